"""The reader threads, and the hooks in the interpreter. The limits and the reads are the whole process's."""

from collections.abc import Callable

def install(file_class: type, opener_for: Callable[[str], Callable[[str, int], int] | None], /) -> None:
    """Give `open(path)` for reading the opener that the function returns, and start to count `writes`."""

def writes() -> int:
    """Return a number that grows when the process may have changed a file, or had another do so.

    That is when Python opens one for writing, renames or deletes one, starts a program or connects to a
    host; and when any code in this thread writes to a file that is not in memory alone.
    """

def submit(path: bytes, depth: int, budget: int, /) -> int:
    """Queue a read of an absolute path, and set the limits. Return its ticket, or -1 if it is refused."""

def wait(ticket: int, timeout_s: float, /) -> tuple[int, int, float, float, int, bool, bool] | None:
    """Return the fields of a read's `Outcome`, or None if it is still under way."""

def is_unchanged(ticket: int, /) -> bool:
    """Ask the storage whether a finished read's path leads to the same file, with the same status."""

def release(ticket: int, was_used: bool, keep_open: bool, /) -> None:
    """End a read, finished or not. Its descriptor is closed, or with `keep_open` becomes the caller's."""
