"""Up to eight jobs come and go on a small pool while their processes and the server are killed, stopped and
interrupted. Every sample is checked.

python -m benchmarks.soak PHOTOS [--minutes 20] [--seed 0]

A job's training step is a sleep, long enough that the jobs together don't need more than the machine's CPUs.
A stall is then Potluck's doing, and not the scheduler's. The seed decides the jobs and the faults; where in
a job's work each fault lands is left to chance. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import dataclasses
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from benchmarks import slow_mount
from benchmarks.common import describe_machine
from benchmarks.soak import faults
from benchmarks.soak.faults import HANG_S, SIGNALS, VICTIMS, Steps, pause, until
from benchmarks.soak.jobs import INTERRUPTED, Job, descendants, prepare_to_fork, send, start
from benchmarks.soak.memory import sizes_of, usage
from benchmarks.soak.report import FAULTS_A_MINUTE, STALL_S, Record, show
from benchmarks.soak.truth import BATCH_SIZE, Course, Truth
from potluck.client import control
from potluck.client.home import Home

RESIDENTS = [
    Course("train", "order", 2, persistent=True, seed=1),
    Course("crop", "exact", "auto", sealed=False, seed=2),
]
PASSING = [
    Course("train", "exact", 2, seed=3),
    Course("train", "exact", 2, seed=3),  # With one seed, two jobs also share random steps.
    Course("crop", "exact", 2, persistent=True, sealed=False, seed=4),
    Course("validate", "exact", 0, seed=5),
    Course("validate", "order", 1, sealed=False),
    Course("train", "order", "auto", persistent=True),
    Course("crop", "order", 0),
    Course("train", "all", 1),
    Course("train", "all", "auto", sealed=False),
    Course("multi-crop", "exact", 2, seed=6),
    Course("multi-crop", "all", 1),
    Course("train", "exact", 2, slow=True, seed=7),
    Course("crop", "order", "auto", sealed=False, slow=True),
]
MOST_JOBS = 8
POOL = 0.25  # Of the decoded files.

_TICK_S = 0.05
_OPEN_MS = 10  # On the slow mount.
_FAULTS_AHEAD = 1.2  # Of the target, since some find no victim.
_SPARED = (0.4, 0.65)  # In this part of the run the server is only stopped, so that a leak has time to show.
_WEIGHINGS = 120


class Soak:
    def __init__(self, truth: Truth, folder: Path, seed: int, seconds: float, step_s: float) -> None:
        self._truth, self._seconds, self._step_s, self._seed = truth, seconds, step_s, seed
        self._home, self._log = Home(folder / "home"), folder / "jobs.log"
        self._jobs: list[Job] = []
        self._under_way: list[Steps] = []
        self._server_is_hurt = False
        self.record = Record()

    def run(self) -> None:
        for name in [name for name in os.environ if name.startswith("POTLUCK_")]:
            del os.environ[name]
        memory = int(POOL * self._truth.decoded_bytes)
        os.environ.update(POTLUCK_HOME=str(self._home.folder), POTLUCK_MEMORY=f"{memory}B")
        prepare_to_fork()
        self._began = time.monotonic()
        psutil.cpu_percent()
        try:
            for course in RESIDENTS:
                self._start(course, resident=True)
            self._step_through(self._come_and_go(), self._strike(), self._weigh())
            self.record.busy = psutil.cpu_percent() / 100
            self._step_through(self._wind_down())
        finally:
            send(descendants(), signal.SIGKILL)
            self._reap()

    @property
    def _progress(self) -> float:
        return (time.monotonic() - self._began) / self._seconds

    @property
    def _spares_server(self) -> bool:
        return _SPARED[0] < self._progress < _SPARED[1]

    def _step_through(self, *steps: Steps) -> None:
        self._under_way += steps
        while self._under_way:
            time.sleep(_TICK_S)
            self._reap()
            for job in list(self._jobs):
                self._hear(job)
            for each in list(self._under_way):
                if next(each, StopIteration) is StopIteration:
                    self._under_way.remove(each)

    def _start(self, course: Course, resident: bool = False) -> None:
        self._jobs.append(start(course, resident, self._truth, self._step_s, self._log))
        self.record.jobs += 1
        self.record.most_jobs = max(self.record.most_jobs, len(self._jobs))

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for job in [job for job in self._jobs if job.process.pid == ended[0]]:
                    job.status = os.waitstatus_to_exitcode(ended[1])

    def _hear(self, job: Job) -> None:
        record, now = self.record, time.monotonic()
        name = f"job {job.process.pid} at {now - self._began:.0f} s, {job.course}"
        for batch in job.news():
            job.heard_at, job.batches, job.was_asked = now, job.batches + 1, False
            record.checked += batch.samples
            record.reused += batch.reused
            record.wrong += [f"{name}: {text}" for text in batch.wrong]
            waited_s = batch.got_at - batch.asked_at
            if waited_s > max(record.stalls, default=(0,))[0] and not job.was_victim(*batch[:2]):
                record.stalls.append((waited_s, f"its batch {job.batches}, at {now - self._began:.0f} s"))
        if job.status is not None:
            self._jobs.remove(job)
            job.pipe.close()
            if not (job.is_leaving and job.status in (0, INTERRUPTED, -signal.SIGKILL)):
                record.failures.append(f"{name}: ended with status {job.status}")
        elif now - job.heard_at > HANG_S:
            record.failures.append(f"{name}: no batch for {HANG_S:g} s")
            job.heard_at, job.is_leaving = now, True
            send([job.process], signal.SIGKILL)
        elif now - job.heard_at > STALL_S and not (job.was_asked or job.was_victim(job.heard_at, now)):
            self._note(f"job {job.process.pid} is stalled, {job.course}")
            job.log_stacks()

    def _note(self, text: str) -> None:
        with self._log.open("a") as log:
            print(f"{time.monotonic() - self._began:.1f} s: {text}", file=log)

    def _come_and_go(self) -> Steps:
        luck = random.Random(f"{self._seed} jobs")
        while self._progress < 1:
            if len(self._jobs) < MOST_JOBS:
                course = luck.choice(PASSING)
                self._start(
                    course if course.is_torchs else dataclasses.replace(course, seed=luck.getrandbits(31))
                )
            elif luck.random() < 0.1 and (jobs := self._free_jobs(may_end=True)):
                self._dismiss(luck.choice(jobs))
            yield from pause(luck.uniform(0.2, 1.8))

    def _free_jobs(self, may_end: bool) -> list[Job]:
        jobs = [job for job in self._jobs if not (job.is_busy or job.is_leaving)]
        return [job for job in jobs if not (may_end and job.resident)]

    def _dismiss(self, job: Job) -> None:
        job.is_leaving = True
        with contextlib.suppress(OSError):
            job.pipe.send("leave")

    def _strike(self) -> Steps:
        luck = random.Random(f"{self._seed} faults")
        gap_s, due = 60 / FAULTS_A_MINUTE / _FAULTS_AHEAD, time.monotonic()
        for victim, how in _shuffled_rounds(luck):
            due += luck.uniform(0, 2 * gap_s)
            yield from pause(due - time.monotonic())
            if self._progress >= 1:
                return
            own_luck = random.Random(luck.random())
            if victim == "server":
                self._under_way.append(self._hurt_server(how, own_luck))
                continue
            jobs = self._free_jobs(may_end=victim != "worker" and how != "stopped")
            if jobs := [job for job in jobs if job.course.workers or victim != "worker"]:
                job = own_luck.choice(jobs)
                self._note(f"job {job.process.pid}: {victim} {how}")
                fault = faults.hurt_job(job, victim, how, own_luck, self.record)
                next(fault, None)  # At once, while the job is still free.
                self._under_way.append(fault)

    def _hurt_server(self, how: str, luck: random.Random) -> Steps:
        """One at a time, so that each is measured to its end."""
        while self._server_is_hurt:
            yield
        self._server_is_hurt = True
        how = "stopped" if self._spares_server else how
        self._note(f"the server is {how}")
        yield from faults.hurt_server(self._home, self._jobs, how, luck, self.record)
        self._server_is_hurt = False

    def _weigh(self) -> Steps:
        while self._progress < 1:
            yield from pause(max(2, self._seconds / _WEIGHINGS))
            residents = [job.process for job in self._jobs if job.resident]
            self.record.usage.append((yield from usage(descendants(), residents)))
            if self._spares_server and (server := faults.find_server()):
                self.record.spared_server.append(sizes_of(server)["Anonymous"])

    def _wind_down(self) -> Steps:
        for job in self._jobs:
            self._dismiss(job)
        yield from until(lambda: not self._jobs and len(descendants()) <= 1, time.monotonic())
        leftovers = self.record.leftovers
        if server := faults.find_server():
            if jobs := getattr(control.status(self._home), "jobs", None):
                leftovers.append(f"the server still lists {len(jobs)} jobs")
            yield from until(lambda: len(server.net_connections("unix")) == 1, time.monotonic(), 5)
            if connections := len(server.net_connections("unix")) - 1:
                leftovers.append(f"the server still has {connections} connections")
            control.stop(self._home)
        yield from until(lambda: not descendants(), time.monotonic(), 5)
        leftovers += [f"process {process.pid} ({process.name()})" for process in descendants()]
        leftovers += [str(path) for path in self._home.folder.glob("*.sock")]
        if self._log.exists() and "no longer bit for bit" in self._log.read_text():
            self.record.failures.append("a replacement said that its batches differ")


def _shuffled_rounds(luck: random.Random) -> Iterator[tuple[str, str]]:
    kinds = list(itertools.product(VICTIMS, SIGNALS))
    while True:
        yield from luck.sample(kinds, len(kinds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of real photos, which is only read")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--files", type=int, default=400, help="the most photos to use")
    parser.add_argument("--step", type=float, default=0.2, help="seconds that a job's training step takes")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(describe_machine(), flush=True)
    truth = Truth(arguments.photos, arguments.files, PASSING)
    print(
        f"{arguments.minutes:g} minutes, seed {arguments.seed}; {len(truth.paths)} photos, "
        f"a pool of {POOL * truth.decoded_bytes / 1e6:.0f} MB ({POOL:.0%} of them); "
        f"each job is paced by a simulated step of {arguments.step:g} s for {BATCH_SIZE} samples"
    )
    folder = Path(tempfile.mkdtemp(prefix="potluck-soak-"))
    soak = Soak(truth, folder, arguments.seed, 60 * arguments.minutes, arguments.step)
    with slow_mount.mounted(arguments.photos.resolve(), _OPEN_MS) as mount:
        truth.slow_paths = [str(mount.folder / Path(p).relative_to(arguments.photos)) for p in truth.paths]
        soak.run()
    if not show(soak.record, arguments.minutes):
        sys.exit(f"The jobs' and the servers' logs are in {folder}")
    shutil.rmtree(folder)
