"""Named moments at which a test can run a function, to hold or kill a process exactly there.

Nothing is registered outside the tests, and forked processes inherit what is.
"""

from collections.abc import Callable

hooks: dict[str, Callable[..., object]] = {}


def reach(point: str, *details: object) -> None:
    """Call the hook of this point with the details, if it has one."""
    if hooks and (hook := hooks.get(point)):
        hook(*details)
