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
    def __init__(self, path: str, arguments: Sequence[str]) -> None:
        if not os.path.isfile(path):
            raise ValueError(f"{path} is not a file." if os.path.exists(path) else f"{path} does not exist.")
        self._argv = [path, *arguments]
        self._file = os.path.abspath(path)
        self._module = types.ModuleType("__main__")
        vars(self._module).update(__file__=self._file, __loader__=SourceFileLoader("__main__", self._file))

    @contextlib.contextmanager
    def as_main(self) -> Iterator[None]:
        """While this lasts, the script's classes pickle, and spawned workers find them."""
        before, sys.modules["__main__"] = sys.modules["__main__"], self._module
        try:
            with command_line(self._argv, os.path.dirname(os.path.realpath(self._file))):
                yield
        finally:
            sys.modules["__main__"] = before

    def run(self) -> None:
        """Within `as_main`. Whatever the script raises goes to the caller, `SystemExit` too."""
        exec(
            compile(Path(self._file).read_bytes(), self._file, "exec", dont_inherit=True), vars(self._module)
        )


@contextlib.contextmanager
def command_line(argv: Sequence[str], folder: str) -> Iterator[None]:
    """`folder` is where imports look first."""
    before = sys.argv, sys.path[:]
    sys.argv = list(argv)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.argv, sys.path[:] = before


@contextlib.contextmanager
def output_to_standard_error() -> Iterator[None]:
    """Keeps standard output for the result, whatever the script prints or puts in its place."""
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
    """In one line, with the last place in the user's own code."""
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg} ({error.filename}, line {error.lineno})"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}".removesuffix(": ") + place


def is_users(filename: str) -> bool:
    libraries = (os.path.dirname(os.__file__) + os.sep, str(Path(__file__).parents[1]) + os.sep, "<")
    return not filename.startswith(libraries) and "-packages" + os.sep not in filename
