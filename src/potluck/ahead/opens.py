"""Where a file that was read ahead stands in for an open of it.

What is handed over is the real file, opened sooner, with its content in the page cache. Python's own `open`
gets it through `opener_for`; Potluck's decoders call `open_whole`; C libraries are given a copy.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from potluck.ahead.reads import Sample
from potluck.context.file_names import name_of, path_of
from potluck.context.interruptions import raise_if_users
from potluck.context.torch_internals import untraced
from potluck.machine.forks import Descriptor
from potluck.machine.linux import anonymous_file

_LONGEST_COPY = 256 << 20


class _Current(threading.local):
    sample: Sample | None = None  # Only while its files are being watched, or read ahead.


current = _Current()


def note_whole(file: Any) -> None:
    """Record that this path, or open file, is taken whole. Only such files are read ahead."""
    if (sample := current.sample) and (path := name_of(file)) and path not in sample.whole:
        sample.whole.append(path)


def open_whole(path: Any) -> int:
    """Open a file that is to be taken whole, as `os.open` does. Read it only with `pread`."""
    if current.sample and (fd := _borrow(path)) is not None:
        return os.dup(fd)
    return os.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)


def from_memory(read: Callable[..., Any], file: Any) -> Callable[..., Any]:
    """Wrap a function that opens its first argument in C and reads it whole, so that it gets a copy.

    After any failure it is given the real path, so that errors and their messages are the library's.
    """
    if current.sample is None or path_of(file) is None:
        return read

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if args and args[0] is file and (fd := _borrow(file)) is not None:
            try:
                with contextlib.closing(_copy_of(fd)) as copy:
                    value = read(type(file)(f"/proc/self/fd/{copy.fd}"), *args[1:], **kwargs)
                if value is not None:
                    return value
            except Exception as error:
                raise_if_users(error)
        return read(*args, **kwargs)

    return wrapped


@untraced
def opener_for(path: str) -> Callable[[str, int], int] | None:
    """Return the `opener` for Python's `open` of this path, or None for the usual one."""
    if (sample := current.sample) is None or sample.borrow(path) is None:
        return None
    return functools.partial(_take, sample)


@untraced
def _take(sample: Sample, path: str, flags: int) -> int:
    return sample.take(path)


def _borrow(file: Any) -> int | None:
    if (sample := current.sample) is None or (path := name_of(file)) is None:
        return None
    note_whole(path)
    return sample.borrow(path)


def _copy_of(fd: int) -> Descriptor:
    copy, size = Descriptor(anonymous_file("potluck-read-ahead", 0)), os.fstat(fd).st_size
    if size > _LONGEST_COPY or os.sendfile(copy.fd, fd, 0, size + 1) != size:
        raise OSError("the file is very long, or is changing")
    return copy


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(current, "sample", None))
