"""Running a user's script as `python script.py` would, inside this process."""

import contextlib
import os
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path


class Script:
    """A Python file with its command-line arguments."""

    def __init__(self, path: str, arguments: Sequence[str]) -> None:
        if not os.path.isfile(path):
            raise ValueError(f"{path} is not a file." if os.path.exists(path) else f"{path} does not exist.")
        self._argv = [path, *arguments]
        self._file = os.path.abspath(path)
        self._module = types.ModuleType("__main__")
        vars(self._module).update(__file__=self._file, __loader__=SourceFileLoader("__main__", self._file))

    @contextlib.contextmanager
    def as_main(self) -> Iterator[None]:
        """Make the script `__main__` for the block, so that its classes pickle for spawned workers."""
        before, sys.modules["__main__"] = sys.modules["__main__"], self._module
        try:
            with command_line(self._argv, os.path.dirname(os.path.realpath(self._file))):
                yield
        finally:
            sys.modules["__main__"] = before

    def run(self) -> None:
        """Run the script, inside `as_main`. Whatever it raises goes to the caller, `SystemExit` too."""
        code = compile(Path(self._file).read_bytes(), self._file, "exec", dont_inherit=True)
        exec(code, vars(self._module))


@contextlib.contextmanager
def command_line(argv: Sequence[str], folder: str) -> Iterator[None]:
    """Set `sys.argv` for the block, and make imports look in `folder` first."""
    before = sys.argv, sys.path[:]
    sys.argv = list(argv)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.argv, sys.path[:] = before


@contextlib.contextmanager
def output_to_standard_error() -> Iterator[None]:
    """Redirect standard output for the block, to keep it for the result whatever the script prints."""
    streams = sys.stdout, sys.stderr
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        sys.stdout, sys.stderr = streams
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def describe(error: BaseException) -> str:
    """Return an error as one line, with the last position in the user's own code."""
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg} ({error.filename}, line {error.lineno})"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}".removesuffix(": ") + place


def is_users(filename: str) -> bool:
    libraries = (os.path.dirname(os.__file__) + os.sep, str(Path(__file__).parents[2]) + os.sep, "<")
    return not filename.startswith(libraries) and "-packages" + os.sep not in filename
