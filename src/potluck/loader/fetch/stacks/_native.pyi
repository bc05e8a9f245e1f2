from types import CodeType

class Sampler:
    def __init__(self, root: CodeType, /) -> None: ...
    def resume(self) -> None:
        """Sample the calling thread, starting the sampling thread if none runs."""

    def pause(self) -> None: ...
    def end(self) -> None:
        """End the sampling thread, until the next `resume`."""

    def take(self) -> tuple[int, list[bytes]]:
        """Return how many stacks were seen since the last call, and a random choice of them.

        Each has a byte for its wait, and then for each call its code, offset and first argument's type.
        """

def describe_code(address: int, /) -> tuple[str, str, int, bytes] | None:
    """Return a code object's file, name, first line and line table, or None if there is none there."""

def describe_type(address: int, /) -> str:
    """Return the name of the class at an address, or "" if there is none, or it is built in."""
