"""Slates: a few words of shared memory on which each worker notes what it is doing.

The loader reads them only when a worker has died or is late, so they cost no message and no system call.
"""

import os
from multiprocessing import reduction
from typing import Any, NamedTuple

from potluck.loader.fetch.fetcher import WHOLE
from potluck.machine.forks import Descriptor
from potluck.machine.linux import Mapping, anonymous_file

# Places other than those of a batch's samples, which count from 0.
IDLE = -2
TAKING = -3  # It may have taken a task from the board, and not noted which.
STARTING = -4

_WORDS = 8  # A cache line for each, and the first for the loader.
_TASK, _PLACE, _RESIDENT = range(3)


class Position(NamedTuple):
    task: int  # The last that it began.
    place: int

    @property
    def is_in_task(self) -> bool:
        return self.place >= WHOLE


class WorkerStatus:
    def __init__(self, words: memoryview) -> None:
        self._words = words
        self.place = words[_PLACE : _PLACE + 1]

    def note(self, task: int, place: int) -> None:
        self._words[_TASK], self._words[_PLACE] = task, place

    @property
    def spot(self) -> Position:
        return Position(self._words[_TASK], self._words[_PLACE])

    @property
    def resident(self) -> int:
        """The worker's memory when it last looked."""
        return self._words[_RESIDENT]

    @resident.setter
    def resident(self, size: int) -> None:
        self._words[_RESIDENT] = size


class StatusTable:
    """Those of one crew, by the workers' numbers. It pickles only while a process is being started."""

    def __init__(self, file: Descriptor) -> None:
        self._file = file
        self._words = Mapping(file.fd, os.fstat(file.fd).st_size, writable=True).view.cast("q")

    @classmethod
    def blank(cls, count: int) -> "StatusTable":
        return cls(Descriptor(anonymous_file("potluck-status", (count + 1) * _WORDS * 8)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (reduction.DupFd(self._file.fd),)

    def __getitem__(self, number: int) -> WorkerStatus:
        return WorkerStatus(self._words[(number + 1) * _WORDS : (number + 2) * _WORDS])

    @property
    def awaited(self) -> int:
        """The loader can't go on before this task has been answered."""
        return self._words[0]

    @awaited.setter
    def awaited(self, task: int) -> None:
        self._words[0] = task

    def close(self) -> None:
        self._file.close()
        self._words = memoryview(bytearray(self._words)).cast("q")  # Unmaps it.


def _inherited(handle: Any) -> StatusTable:
    os.set_inheritable(fd := handle.detach(), False)
    return StatusTable(Descriptor(fd))
