"""A few words of shared memory in which each worker records what it is doing.

The loader reads them only when a worker has died or is late, so they cost no message and no system call.
"""

import os
from multiprocessing import reduction
from typing import Any, NamedTuple

from potluck.loader.fetch.fetcher import WHOLE
from potluck.machine.forks import Descriptor
from potluck.machine.linux import Mapping, anonymous_file

NO_TASK = -1

# Places other than those of a batch's samples, which count from 0.
IDLE = -2
TAKING = -3  # It may have taken a task from the task queue, and not recorded which.
STARTING = -4

_WORDS = 8  # A cache line for each worker, after one for the loader.


class Position(NamedTuple):
    """The last task that a worker began, and its place in that task."""

    task: int
    place: int

    @property
    def is_in_task(self) -> bool:
        return self.place >= WHOLE


class WorkerStatus:
    """One worker's row of the table. Each attribute is a view of one word, read and written as `view[0]`."""

    def __init__(self, words: memoryview) -> None:
        self._task, self.place = words[0:1], words[1:2]
        self.resident = words[2:3]  # The worker's memory when it last looked.

    @property
    def position(self) -> Position:
        return Position(self._task[0], self.place[0])

    def begin(self, task: int, place: int) -> None:
        self._task[0], self.place[0] = task, place

    def reset(self) -> None:
        self._task[0], self.place[0], self.resident[0] = NO_TASK, STARTING, 0


class StatusTable:
    """The statuses of a group's workers, by their numbers. It pickles only while a process is starting."""

    def __init__(self, file: Descriptor) -> None:
        self.file = file
        self._words = Mapping(file.fd, os.fstat(file.fd).st_size, writable=True).view.cast("q")

    @classmethod
    def blank(cls, count: int) -> "StatusTable":
        return cls(Descriptor(anonymous_file("potluck-status", (count + 1) * _WORDS * 8)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (reduction.DupFd(self.file.fd),)

    def __getitem__(self, number: int) -> WorkerStatus:
        return WorkerStatus(self._words[(number + 1) * _WORDS : (number + 2) * _WORDS])

    @property
    def awaited(self) -> int:
        """The task that the loader is waiting for, which no worker may put off."""
        return self._words[0]

    @awaited.setter
    def awaited(self, task: int) -> None:
        self._words[0] = task

    def close(self) -> None:
        self.file.close()
        self._words = memoryview(bytearray(self._words)).cast("q")  # Unmaps the file.


def _inherited(handle: Any) -> StatusTable:
    os.set_inheritable(fd := handle.detach(), False)
    return StatusTable(Descriptor(fd))
