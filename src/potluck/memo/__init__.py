"""`potluck.shared`: the user's own pure functions, with their results in the pool.

Start with `wrapper.py`. `calls.py` decides each call, `keys.py` makes its key, `watch.py` observes it, and
`files.py` keeps the files that it used. `unseen.py` says when C code may have used others.
"""

from potluck.memo.wrapper import shared

__all__ = ["shared"]
