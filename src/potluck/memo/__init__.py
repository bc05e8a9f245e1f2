"""`potluck.shared`: the user's own pure functions, with their results in the pool.

`wrapper` stands in for the function, `calls` decides each call, `keys` names it and `watch` observes it.
"""

from potluck.memo.wrapper import shared

__all__ = ["shared"]
