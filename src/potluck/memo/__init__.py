"""`potluck.shared`: the user's own pure functions, with their results in the pool.

Start with `wrapper.py`. `calls.py` decides each call, `keys.py` makes its key and `watch.py` observes it.
"""

from potluck.memo.wrapper import shared

__all__ = ["shared"]
