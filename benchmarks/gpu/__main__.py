"""Run the CUDA tests, and time torch's loader and Potluck's on a GPU: alone, and training ResNet-18.

python -m benchmarks.gpu [--output gpu.md]

It makes its own photos, and writes each figure to the file as soon as it has it. Without a GPU it runs a tiny
version on the CPU, which only shows that the command works.
"""

import argparse
import contextlib
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import psutil
import torch

from benchmarks.common import describe_machine, distinct_files
from benchmarks.jobs import JobSpec
from potluck.cli.demo.job_group import JobGroup, Result, private_server
from potluck.cli.demo.photos import write_synthetic
from potluck.machine.cpus import allowed_cpus
from potluck.machine.timeouts import timeouts

PARTS = ("tests", "loaders", "training")
EPOCHS = 3
FIRST, LATER = slice(0, 1), slice(EPOCHS - 1, None)
JOBS = 3


@dataclass(frozen=True)
class Scale:
    """How much is run. An epoch has as many batches for each worker, so more cores take no longer."""

    device: str
    workers: list[int]  # For the loaders alone.
    training_workers: int  # Of all jobs together.
    training_files: int
    batch_size: int  # Training has twice this.
    batches: int  # For each worker of a loader alone.
    later_s: float  # A loader alone runs more epochs until its later ones have lasted this long.

    @classmethod
    def of_this_machine(cls) -> "Scale":
        if not torch.cuda.is_available():
            return cls("cpu", [2], JOBS, training_files=2, batch_size=1, batches=1, later_s=0)
        cores = min(max(len(allowed_cpus()), 4), 16)
        workers = [count for count in (2, 4, 8, 16) if count <= cores]
        training = cores // 4 * JOBS
        return cls(
            "cuda", workers, training, training_files=1024 * training, batch_size=64, batches=8, later_s=2
        )

    def files(self, workers: int) -> int:
        return workers * self.batches * self.batch_size


class Report:
    """Markdown, written line by line to the file and the terminal."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def say(self, text: str) -> None:
        for stream in (self._file, sys.stdout):
            print(text, file=stream, flush=True)

    def table(self, title: str, *columns: str) -> None:
        self.say(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")

    def row(self, *cells: object) -> None:
        self.say(f"| {' | '.join(map(str, cells))} |")


class Bench:
    """Runs the jobs, each time with a new server and so an empty pool of the default size."""

    def __init__(self, group: JobGroup, folder: str, scale: Scale, report: Report) -> None:
        self._group, self._folder, self._scale, self._report = group, folder, scale, report

    def loaders(self) -> None:
        scale = self._scale
        title = f"The loaders alone: persistent workers, {scale.batches} batches of {scale.batch_size} each."
        self._table(title, "Workers")
        for workers in scale.workers:
            extras = {"files": scale.files(workers), "later_s": scale.later_s, "trains": False}
            for ways in (["plain"], ["pin_memory", "device"]):
                self._compare(workers, ways, 1, workers, scale.batch_size, extras)

    def training(self) -> None:
        scale, size = self._scale, 2 * self._scale.batch_size
        self._table(f"Training ResNet-18 on {scale.training_files:,} files in batches of {size}.", "Jobs")
        extras = {"files": scale.training_files, "later_s": 0, "trains": True}
        for jobs in (1, JOBS):
            workers = scale.training_workers // jobs
            label = f"{jobs} × {workers} workers"
            ceiling = self._run(False, jobs, workers, size, extras | {"way": "no loader"})
            self._report.row(label, "no loader", "", f"{ceiling.rate(LATER):,.0f}", "", "", "")
            self._compare(label, ["pin_memory", "device"], jobs, workers, size, extras)

    def _table(self, title: str, label: str) -> None:
        columns = "torch, first epoch", "torch, later", "Potluck, first epoch", "Potluck, later", "Reused"
        self._report.table(title, label, "Way", *columns)

    def _compare(
        self, label: object, ways: list[str], jobs: int, workers: int, size: int, extras: dict[str, Any]
    ) -> None:
        """Write a row for each of Potluck's ways, beside torch's loader in the first of them."""
        theirs = self._run(False, jobs, workers, size, extras | {"way": ways[0]})
        for way in ways:
            ours = self._run(True, jobs, workers, size, extras | {"way": way})
            if [job[:EPOCHS] for job in ours.digests()] != [job[:EPOCHS] for job in theirs.digests()]:
                self._report.say(f"\nPotluck's batches differ from torch's: {label}, {way}.")
                raise SystemExit(1)
            rates = [(theirs.rate(epochs), ours.rate(epochs)) for epochs in (FIRST, LATER)]
            self._report.row(
                label,
                way,
                *(f"{rate:,.0f}" for rate, _ in rates),
                *(f"{rate:,.0f} ({rate / base:.1f}×)" for base, rate in rates),
                f"{ours.total('reused', LATER) / ours.total('samples', LATER):.0%}",
            )

    def _run(self, potluck: bool, jobs: int, workers: int, size: int, extras: dict[str, Any]) -> Result:
        with private_server() as environment:
            given = {"batch_size": size, "extras": extras | {"device": self._scale.device}}
            specs = [
                JobSpec(self._folder, potluck, seed, EPOCHS, workers, environment, **given)
                for seed in range(jobs)
            ]
            return self._group.run(specs)


def _hardware(scale: Scale) -> str:
    gpu = "No GPU, so these figures mean nothing"
    if scale.device == "cuda":
        gpu = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    memory = psutil.virtual_memory().total / 2**30
    return f"{gpu}; {memory:.0f} GiB of memory, Linux {platform.release()}; {describe_machine()}."


def _passes_tests(scale: Scale, report: Report) -> bool:
    processes = 4 if scale.device == "cuda" else 0
    command = [sys.executable, "-m", "pytest", "-q", f"-n{processes}", "--dist=load", "tests/test_cuda.py"]
    tests = subprocess.run(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    output = tests.stdout.strip()
    report.say(f"\nThe CUDA tests: {output.splitlines()[-1]}")
    if tests.returncode:
        report.say(f"\n```\n{output}\n```")
    return not tests.returncode


@contextlib.contextmanager
def _photos(count: int, report: Report) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="potluck-scenes-") as folder:
        scenes = write_synthetic(Path(folder), min(count, 40), quality=98)  # As many bytes as ImageNet's.
        with distinct_files(Path(folder), count) as files:
            size, decoded = sum(s.stat().st_size for s in scenes) / len(scenes), files.decoded_bytes / count
            report.say(
                f"\nSynthetic JPEGs of {size / 1e3:.0f} kB, {decoded / 1e3:.0f} kB decoded. Rates are images "
                "a second over all jobs. Later epochs are the third and after."
            )
            yield files.folder


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--output", type=Path, default="gpu.md")
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options, began, scale = arguments.parse_args(), time.monotonic(), Scale.of_this_machine()
    os.environ.pop("POTLUCK_MEMORY", None)
    with contextlib.ExitStack() as stack:
        report = Report(stack.enter_context(options.output.open("w", encoding="utf-8")))
        report.say(_hardware(scale))
        folder = stack.enter_context(
            _photos(max(scale.training_files, scale.files(scale.workers[-1])), report)
        )
        settled = time.monotonic() + timeouts.file_settle_s  # A dataset's files weren't written a moment ago.
        has_passed = "tests" not in options.parts or _passes_tests(scale, report)
        group = stack.enter_context(contextlib.closing(JobGroup(JOBS, "benchmarks.gpu.job")))
        time.sleep(max(0, settled - time.monotonic()))
        bench = Bench(group, folder, scale, report)
        if "loaders" in options.parts:
            bench.loaders()
        if "training" in options.parts:
            bench.training()
        report.say(f"\nPotluck's batches equalled torch's. It all took {time.monotonic() - began:.0f} s.")
    if not has_passed:
        raise SystemExit("The CUDA tests failed.")


if __name__ == "__main__":
    main()
