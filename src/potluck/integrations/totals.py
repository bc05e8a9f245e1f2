"""Gathering the totals of a program's processes, for the closing lines of `potluck run`.

The first Python owns a file with no name, which the others append to through `/proc`, so nothing is left
behind however they end. A process that can't reach it prints its own lines.
"""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from potluck.machine.forks import Descriptor

LAUNCHED = "POTLUCK_RUN"  # The launcher's pid, which the program keeps.
REPORT = "POTLUCK_RUN_REPORT"  # The file to write.

_ADDRESS = "POTLUCK_RUN_TOTALS"  # The owner's pid, its descriptor and the file's name.

Entry = dict[str, Any]


class _State:
    is_open = False
    file: Descriptor | None = None
    owner = writer = 0  # The pids that will print, and that have something to add.
    sources: tuple[Callable[[], list[Entry]], ...] = ()


_state = _State()


def is_open() -> bool:
    return _state.is_open


def open_if_launched() -> None:
    if LAUNCHED not in os.environ:
        return
    _state.is_open = True
    if _path() is not None:
        return
    _state.owner = os.getpid()
    atexit.register(_close)  # The first to be registered, and so the last to run.
    with contextlib.suppress(AttributeError, OSError):
        from potluck.machine.linux import anonymous_file  # conda's Python has no `os.memfd_create`.

        name = f"potluck-{os.urandom(8).hex()}"
        _state.file = file = Descriptor(anonymous_file(name, 0))
        os.environ[_ADDRESS] = f"{os.getpid()} {file.fd} {name}"


def add_source(source: Callable[[], list[Entry]]) -> None:
    """Register a function that returns entries of the totals. It is called when this process ends."""
    if _state.writer != os.getpid():
        from multiprocessing import util

        _state.writer, _state.sources = os.getpid(), ()
        if _state.owner != os.getpid():
            # Unlike `atexit`, it runs in a forked rank too.
            util.Finalize(None, _send_to_owner, exitpriority=0)
    _state.sources += (source,)


def note_bypass(name: str) -> None:
    """Record, for the closing lines, a class of loader that ran without Potluck."""
    if is_open():
        _note_bypass(name, os.getpid())


@functools.cache
def _note_bypass(name: str, pid: int) -> None:
    add_source(lambda: [{"bypass": name}])


def _path() -> str | None:
    with contextlib.suppress(KeyError, ValueError, OSError):
        pid, fd, name = os.environ[_ADDRESS].split()
        if name in os.readlink(path := f"/proc/{pid}/fd/{fd}"):  # Both numbers may have been given again.
            return path
    return None


def _own_entries() -> list[Entry]:
    return [entry for source in _state.sources for entry in source()]


def _send_to_owner() -> None:
    import json

    entries = _own_entries()
    if path := _path():
        with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
            file.write(json.dumps(entries).encode() + b"\n")
            return
    _print(entries)


def _close() -> None:
    if _state.owner != os.getpid():
        return
    entries = _own_entries()
    if (path := _path()) and _state.file:
        import json

        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            _state.file.close()  # So that a rank which ends later prints its own lines.
            for line in file:
                entries += json.loads(line)
    if entries or os.environ.get(LAUNCHED) == str(os.getpid()):
        _print(entries, os.environ.get(REPORT))
        _keep_interrupt()


def _keep_interrupt() -> None:
    """Make Python still end by SIGINT after an unhandled Ctrl-C.

    It does so only if the last source code that it ran ended that way, and importing a dataclass runs some.
    """
    if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _print(entries: list[Entry], report_file: str | None = None) -> None:
    from pathlib import Path

    from potluck.integrations.summary import closing_lines, report

    rank = os.environ.get("RANK", "")
    many = rank.isdecimal() and os.environ.get("WORLD_SIZE", "1") != "1"
    alone = len({entry["pid"] for entry in entries if "pid" in entry}) <= 1
    prefix = f"potluck (rank {rank}): " if many and alone else "potluck: "
    lines = closing_lines(entries)
    if report_file:
        path = Path(report_file)
        if many and alone and int(rank):  # Each rank has a launcher of its own, and all name one file.
            path = path.with_stem(f"{path.stem}-rank{rank}")
        lines.append(report(entries, path))
    # The script may have closed or replaced its streams. Its exit status must not change for that.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    if sys.__stderr__ is not None:
        with contextlib.suppress(OSError):
            os.write(2, "".join(f"{prefix}{line}\n" for line in lines).encode())
