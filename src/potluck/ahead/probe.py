"""Finding out, from a few samples, whether a dataset's files keep it waiting."""

import time
from typing import NamedTuple

from potluck.ahead.reads import Sample
from potluck.machine import filesystems
from potluck.machine.cpus import queued_s
from potluck.machine.timeouts import timeouts

_MOST_SAMPLES, _ENOUGH_SLOW = 6, 2  # One slow sample may only have been the first.
_LEAST_SHARE = 0.05  # Of the sample's CPU time.


class _Clocks(NamedTuple):
    queued_s: float
    wall_s: float
    cpu_s: float
    blocks: int

    @staticmethod
    def now() -> "_Clocks":
        return _Clocks(queued_s() or 0.0, time.perf_counter(), time.thread_time(), filesystems.blocks_read())


class Probe:
    """Times some samples in a row. One is slow if it waits, and reads a disk or takes a remote file."""

    def __init__(self) -> None:
        self.is_remote = False
        self.samples: list[Sample] = []
        self._slow = 0

    @property
    def verdict(self) -> bool | None:
        """Whether reads wait, or None until that is known."""
        return True if self._slow >= _ENOUGH_SLOW else False if len(self.samples) >= _MOST_SAMPLES else None

    def start(self) -> None:
        self._began = _Clocks.now()

    def stop(self, sample: Sample) -> None:
        self.samples.append(sample)
        if not sample.whole:
            return
        queued, wall, cpu, blocks = (now - then for now, then in zip(_Clocks.now(), self._began, strict=True))
        if not timeouts.slow_read_s:
            self._slow += 1
        elif wall - cpu - queued > max(timeouts.slow_read_s, _LEAST_SHARE * cpu):
            self.is_remote |= (is_remote := any(map(filesystems.is_remote, sample.whole)))
            self._slow += is_remote or blocks > 0
