"""Running a user's script as `python script.py` would, inside this process."""

import contextlib
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import TextIO


@contextlib.contextmanager
def as_main(path: str, arguments: Sequence[str]) -> Iterator[Callable[[], None]]:
    """Give a function that runs a script. It is `__main__` for the whole block, so its classes pickle."""
    if not os.path.isfile(path):
        raise ValueError(f"{path} is not a file." if os.path.exists(path) else f"{path} does not exist.")
    file, module = os.path.abspath(path), types.ModuleType("__main__")
    vars(module).update(__file__=file, __loader__=SourceFileLoader("__main__", file))

    def run() -> None:
        exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))

    before, sys.modules["__main__"] = sys.modules["__main__"], module
    try:
        with command_line([path, *arguments], os.path.dirname(os.path.realpath(file))):
            yield run
    finally:
        sys.modules["__main__"] = before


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
def output_to_standard_error() -> Iterator[TextIO]:
    """Redirect standard output for the block, and give the real one, which is kept for the result."""
    streams = sys.stdout, sys.stderr
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with open(saved, "w", encoding=sys.stdout.encoding, errors="backslashreplace", closefd=False) as real:
            yield real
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
