"""What a benchmark's job is told, and how it talks to its `JobGroup`."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from potluck.cli.demo import job_group
from potluck.cli.demo.job_group import TimedEpoch, Update


class JobSpec(job_group.JobSpec):
    """The demo's spec, with the choices that only benchmarks make."""

    batch_size: int = 50
    digest: bool = False  # Hash every batch.
    extras: dict[str, Any] = msgspec.field(default_factory=dict)  # Each job's module says which it reads.


def say(update: Update, fd: int = 1) -> None:
    os.write(fd, msgspec.json.encode(update) + b"\n")


def serve(prepare: Callable[[JobSpec], Any], timings: Callable[[JobSpec, Any], Iterator[TimedEpoch]]) -> None:
    """Run the specs on standard input. `prepare` runs before the start, and `timings` gets its result."""
    environment = dict(os.environ)
    say(Update(waiting=True))
    for line in sys.stdin.buffer:
        spec = msgspec.json.decode(line, type=JobSpec)
        os.environ.clear()
        os.environ.update(environment | spec.environment)
        prepared = prepare(spec)
        say(Update(waiting=True))
        sys.stdin.buffer.readline()
        for timing in timings(spec, prepared):
            say(Update(timing=timing))
        say(Update(waiting=True))
