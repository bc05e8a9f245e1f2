"""Judge the diagnosis: its top cost against py-spy's, or its promised gains against measured ones.

python -m benchmarks.verdicts {costs,gains} PHOTOS

A job has one persistent worker and a pool too small for its data, so that there is something to advise.
"""

import argparse
import contextlib
import functools
import os
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

import potluck
from benchmarks import tuning_jobs
from benchmarks.common import describe_machine
from benchmarks.verdicts.cases import CASES, REAL, Job, prepared
from benchmarks.verdicts.outside import is_same, watching
from potluck.machine.timeouts import timeouts
from potluck.protocol.profile import Profile
from potluck.report.model import parts_of
from potluck.report.remedies import Remedy
from potluck.report.verdict import judge

_TOLERANCE = 0.3


class Run(NamedTuple):
    rate: float  # Epochs a second, by a clock that owes nothing to the loader's.
    profile: Profile
    spied: Counter[str] | None


def _train(job: Job, seconds: float, is_spied: bool) -> Run:
    """Run one epoch, and then two or more for so many seconds. The rate is of their later half."""
    os.environ["POTLUCK_MEMORY"] = f"{job.memory}B"
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: job.cpus])
    torch.set_num_threads(1)
    dataset, arguments = job.loading
    loader = potluck.DataLoader(dataset, num_workers=job.workers, persistent_workers=True, **arguments)

    def epoch() -> float:
        began = time.perf_counter()
        for _ in loader:
            time.sleep(job.step_s)
        return time.perf_counter() - began

    epoch()
    with watching() if is_spied else contextlib.nullcontext() as spied:
        took = [epoch(), epoch()]
        while sum(took) < seconds:
            took.append(epoch())
    later = took[len(took) // 2 :]
    return Run(len(later) / sum(later), loader._runtime.metrics.profile(), spied)


def run(job: Job, seconds: float, is_spied: bool = False) -> Run:
    return tuning_jobs.run([functools.partial(_train, job, seconds, is_spied)])[0]


def followed(job: Job, remedy: Remedy) -> Job | None:
    """Return the job that has taken the advice, or None if it can't be taken here."""
    if job.changed and remedy.kind in job.changed:
        return replace(job, loading=job.changed[remedy.kind])
    changes = {
        "workers": {"workers": remedy.setting},
        "pool": {"memory": remedy.setting},
        "faster training": {"step_s": job.step_s / 2},
    }
    if 2 * job.cpus <= len(os.sched_getaffinity(0)):
        changes["cpus"] = {"cpus": 2 * job.cpus, "workers": remedy.setting}
    return replace(job, **changes[remedy.kind]) if remedy.kind in changes else None


def judge_costs(name: str, job: Job, options: argparse.Namespace) -> list[bool]:
    _, profile, spied = run(job, options.seconds, is_spied=True)
    parts = sorted(parts_of(profile), key=lambda part: -part.seconds)
    total_s = sum(part.seconds for part in parts)
    ours = ", ".join(f"{part.name} {part.seconds / total_s:.0%}" for part in parts[: options.top])
    theirs = ", ".join(
        f"{work} {count / spied.total():.0%}" for work, count in spied.most_common(options.top)
    )
    agrees = is_same(spied.most_common(1)[0][0], parts[0].name)
    print(f"{name}: {'agrees' if agrees else 'DIFFERS'}\n  Potluck: {ours}\n  py-spy:  {theirs}", flush=True)
    return [agrees]


def judge_gains(name: str, job: Job, options: argparse.Namespace) -> list[bool]:
    rate, profile, _ = run(job, options.seconds)
    verdict, kept = judge(profile), []
    print(f"{name}: {verdict.headline} {verdict.evidence}")
    for remedy in verdict.remedies:
        outcome = "not followed"
        if remedy.is_known and (changed := followed(job, remedy)):
            gain = run(changed, options.seconds).rate / rate
            kept.append(abs(gain / remedy.gain - 1) <= _TOLERANCE)
            outcome = f"measured {gain:.2f}×{'' if kept[-1] else ', MISSED'}"
        print(f"  {remedy.expected_gain}, {outcome}: {remedy.action}", flush=True)
    if options.record:
        brief = msgspec.structs.replace(profile, pid=1, command="", moments=[], recent=None, slowest=[])
        (options.record / f"{name}.json").write_bytes(msgspec.json.encode(brief) + b"\n")
    return kept


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("judged", choices=["costs", "gains"])
    arguments.add_argument("photos", type=Path, help="a folder of real photos, which is only read")
    arguments.add_argument("--cases", nargs="+", choices=CASES)
    arguments.add_argument("--seconds", type=float, default=5, help="for each run, after its first epoch")
    arguments.add_argument("--top", type=int, default=3, help="how many costs to print")
    arguments.add_argument("--record", type=Path, help="a folder for the profiles whose gains are judged")
    options = arguments.parse_args()
    print(describe_machine(), flush=True)
    check, cases = (judge_costs, REAL) if options.judged == "costs" else (judge_gains, CASES)
    timeouts.file_settle_s, results = 0, []  # No file changes once it has been written.
    for name in options.cases or cases:
        with prepared(name, options.photos) as job:
            results += check(name, job, options)
    print(f"{sum(results)} of {len(results)} hold")


if __name__ == "__main__":
    main()
