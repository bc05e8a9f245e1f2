"""Borrowing CPUs from a Ray cluster, whose machines are namespaces on this one. It needs root.

python -m benchmarks.cluster PHOTOS
"""

import contextlib
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import machines
from benchmarks.common import Files, describe_machine, distinct_files, parser

NODE_CPUS = 4
WINDOW_S = 8
WAIT_S, SHORT_WAIT_S = 0.05, 0.01  # For each file. With the second, actors start late in the epoch.
NOTICED_S = 45  # By when Ray knows that a node has gone.
NODE_CORES = 32  # Of the node in the calculation.

Totals = dict[str, float]


class Job:
    def __init__(self, machine: machines.Machine, files: Files, log: Path, *options: object) -> None:
        self._log = log
        self.process = machine.start(
            sys.executable, "-m", "benchmarks.cluster_job", files.folder, log, *options
        )

    def totals(self) -> Totals | None:
        lines = self._log.read_text().split("\n")[:-1]
        return json.loads(lines[-1]) if lines else None

    def unaided_s(self) -> float:
        rows = map(json.loads, self._log.read_text().splitlines())
        return max(totals["elapsed_s"] for totals in rows if not totals["remote_samples"])

    def until(self, condition: Callable[[Totals], bool]) -> Totals:
        deadline = time.monotonic() + 240
        while not ((totals := self.totals()) and condition(totals)):
            if time.monotonic() > deadline or self.process.poll() is not None:
                raise SystemExit(f"A job has ended or does not get its workers: {totals}")
            time.sleep(0.2)
        return totals

    def after(self, seconds: float) -> Totals:
        end = time.monotonic() + seconds
        return self.until(lambda totals: totals["at"] >= end)

    def rates(self, workers: int, actors: int, repeats: int) -> list[float]:
        self.until(lambda totals: (totals["workers"], totals["remote_workers"]) == (workers, actors))
        marks = [self.after(WINDOW_S) for _ in range(repeats + 1)]
        return [(b["samples"] - a["samples"]) / (b["at"] - a["at"]) for a, b in itertools.pairwise(marks)]


@contextlib.contextmanager
def job(machine: machines.Machine, files: Files, *options: object) -> Iterator[Job]:
    with tempfile.NamedTemporaryFile() as log:
        started = Job(machine, files, Path(log.name), *options)
        try:
            yield started
        finally:
            for process in machine.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if log.name in process.cmdline():
                        process.kill()
            started.process.wait()


def compare(title: str, fewer: list[float], more: list[float]) -> None:
    low, high = statistics.median(fewer), statistics.median(more)
    spread = f"{min(more) / max(fewer):.2f} to {max(more) / min(fewer):.2f}"
    print(f"{title}: {low:.0f}/s and {high:.0f}/s, {high / low:.2f}x ({spread}), target 1.7x", flush=True)


def scaling(files: Files, repeats: int) -> None:
    slow = ("--wait", WAIT_S)
    with machines.ray_cluster([0, NODE_CPUS, NODE_CPUS], POTLUCK_MEMORY="200MB") as (trainer, _, second):
        with job(trainer, files, *slow, "--cluster", "auto") as helped:
            two = helped.rates(1, 2 * NODE_CPUS, repeats)
        second.close()
        time.sleep(NOTICED_S)
        with job(trainer, files, *slow, "--cluster", "auto") as helped:
            one = helped.rates(1, NODE_CPUS, repeats)
        compare("One local worker, with one other node and with two", one, two)
        with job(trainer, files, *slow, "--cap", NODE_CPUS) as alone:
            one = alone.rates(NODE_CPUS, 0, repeats)
        with job(trainer, files, *slow, "--cap", NODE_CPUS, "--cluster", "auto") as helped:
            two = helped.rates(NODE_CPUS, NODE_CPUS, repeats)
        compare(f"{NODE_CPUS} local workers, alone and with one other node", one, two)


def sharing(files: Files, _: int) -> None:
    for wait_s in (WAIT_S, SHORT_WAIT_S):
        share_an_epoch(files, wait_s)


def share_an_epoch(files: Files, wait_s: float) -> None:
    with contextlib.ExitStack() as stack:
        memory = f"{files.decoded_bytes * 2 // 3}B"
        trainer, *_ = cluster = stack.enter_context(machines.ray_cluster([0, 3, 3], POTLUCK_MEMORY=memory))
        options = ("--wait", wait_s, "--cluster", "auto", "--epochs", 1, "--seed")
        jobs = [stack.enter_context(job(trainer, files, *options, seed)) for seed in range(3)]
        if any(each.process.wait() for each in jobs):
            raise SystemExit("A job has failed.")
        decodes = [machine.status().decoded for machine in cluster]
        remote = statistics.mean(each.totals()["remote_samples"] / files.count for each in jobs)
        epoch_s = statistics.mean(each.totals()["elapsed_s"] for each in jobs)
        unaided_s = statistics.mean(each.unaided_s() for each in jobs)
        print(
            f"Three jobs, waits of {wait_s * 1e3:.0f} ms: {sum(decodes) / files.count:.3f} decodes a file, "
            f"target 1.2; by machine {decodes}; {remote:.0%} of the samples were remote, "
            f"and none in the first {unaided_s:.0f} s of {epoch_s:.0f}",
            flush=True,
        )


def cost(files: Files, repeats: int) -> None:
    rows = []
    with (
        machines.ray_cluster([0, 1], POTLUCK_MEMORY="100MB") as (trainer, node),
        job(trainer, files, "--cluster", "auto", "--all-remote") as helped,
    ):
        helped.until(lambda totals: totals["remote_samples"] > 500)
        for _ in range(repeats):
            marks = [
                (
                    helped.after(wait_s)["remote_samples"],
                    trainer.cpu_s(),
                    trainer.received_bytes(),
                    node.cpu_s(),
                )
                for wait_s in (0, WINDOW_S)
            ]
            samples, *amounts = (end - start for start, end in zip(*marks, strict=True))
            rows.append([amount / samples for amount in amounts])
    cpu_s, size, node_s = map(statistics.median, zip(*rows, strict=True))
    print(
        f"Each remote image costs the trainer's machine {cpu_s * 1e6:.0f} µs of CPU and {size / 1e3:.1f} kB, "
        f"and its node {node_s * 1e6:.0f} µs"
    )
    for gigabits in (10, 100):
        rate = gigabits * 1e9 / 8 / size
        print(
            f"  Calculated for {gigabits} Gbit/s: {rate:,.0f} images/s, which takes {rate * cpu_s:.1f} cores "
            f"of the trainer's and {rate * node_s / NODE_CORES:.1f} nodes of {NODE_CORES} cores"
        )


CASES = {"scaling": scaling, "sharing": sharing, "cost": cost}


def main() -> None:
    arguments = parser(__doc__, list(CASES))
    arguments.set_defaults(files=10_000)
    options = arguments.parse_args()
    if reason := machines.unavailable():
        raise SystemExit(f"This benchmark {reason}.")
    print(f"{describe_machine()}, ray {version('ray')}", flush=True)
    with distinct_files(options.photos, options.files) as files:
        for case in options.cases:
            CASES[case](files, options.repeats)


if __name__ == "__main__":
    main()
