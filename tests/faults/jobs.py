"""Jobs forked from the test, each leading a process group as under a shell, and what they leave behind."""

import contextlib
import functools
import gc
import logging
import multiprocessing
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torchvision import datasets, transforms

import potluck
from potluck.loader.epoch.seeding import seed_all
from potluck.pipeline.warming import warm_up
from tests.support.parity import describe
from tests.support.processes import is_gone, wait_until

PATIENCE_S = 60


class Course(NamedTuple):
    """What a job reads. Every epoch starts from one seed, so one that is interrupted can be had again."""

    folder: Path
    seed: int
    workers: int | str
    persistent: bool = False

    def loader(self, loader_class):
        # Only new workers of a fixed number start each epoch with torch's draws.
        draws = self.workers != "auto" and not self.persistent
        crop = transforms.RandomResizedCrop(16, (0.8, 1)) if draws else transforms.Resize((16, 16))
        dataset = datasets.ImageFolder(self.folder, transforms.Compose([crop, transforms.ToTensor()]))
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(self.seed)).tolist()
        workers = 0 if loader_class is not potluck.DataLoader and not draws else self.workers
        return loader_class(
            dataset,
            4,
            sampler=order,
            num_workers=workers,
            persistent_workers=self.persistent and workers != 0,
        )

    def batches(self, loader):
        seed_all(self.seed)
        return map(describe, loader)


@functools.cache
def under_torch(course):
    loader = course.loader(torch.utils.data.DataLoader)
    warm_up(loader.dataset)  # Once, and not in every job.
    return list(course.batches(loader))


class Trainer:
    """The job's side. The test calls its methods."""

    def __init__(self):
        self._loaders, self._begun = {}, {}
        self._interruptions = 0
        self._held = _holdings()

    def begin(self, course):
        batches = self._batches(course)
        self._begun[course] = [next(batches)], batches

    def epoch(self, course):
        """The rest of one that has begun. After Ctrl-C it starts again, as in a notebook."""
        while True:
            try:
                first, batches = self._begun.pop(course, None) or ([], self._batches(course))
                return [*first, *batches]
            except KeyboardInterrupt:
                batches = None
                self._interruptions += 1

    def reused(self):
        return sum(loader.stats().reused for loader in self._loaders.values())

    def leave(self):
        """Returns how often it was interrupted, once it holds no more than before its first loader."""
        self._loaders.clear()
        with contextlib.suppress(AssertionError):
            wait_until(lambda: gc.collect() >= 0 and _holdings() <= self._held, "it has let go")
        assert not _holdings() - self._held, _holdings() - self._held
        return self._interruptions

    def _batches(self, course):
        if course not in self._loaders:
            self._loaders[course] = course.loader(potluck.DataLoader)
        return course.batches(self._loaders[course])


def _holdings():
    with open("/proc/self/maps") as maps:
        held = {line for line in maps if "memfd:potluck" in line}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            held.add(f"{fd} -> {os.readlink(f'/proc/self/fd/{fd}')}")
    return held | {f"process {pid}" for pid in members_of(os.getpid())}


def members_of(group):
    """The live processes of a group, zombies and its leader apart."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(pid) == group != pid and not is_gone(pid):
                found.append(pid)
    return found


class Job:
    """`prepare` runs in the new process. What it and its workers print goes to `log`."""

    def __init__(self, log, prepare=lambda: None):
        self._log, self._is_there = log, True
        self._pipe, theirs = multiprocessing.Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                _serve(theirs, log, prepare)
            finally:
                os._exit(1)
        theirs.close()
        self._reply()

    def send(self, method, *arguments):
        self._pipe.send((method, arguments))

    def call(self, method, *arguments):
        self.send(method, *arguments)
        return self._reply()

    def check_epoch(self, course, sent=False):
        batches = self._reply() if sent else self.call("epoch", course)
        assert batches == under_torch(course)

    def check_quiet(self):
        said = self._log.read_text()
        assert "Traceback" not in said, said
        assert "bit for bit" not in said, said

    def kill_trainer(self):
        if self._is_there:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self._is_there = False

    def close(self):
        if self._is_there or members_of(self.pid):  # Or the group's number may have passed to another.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.kill_trainer()
        self._pipe.close()

    def _reply(self):
        assert self._pipe.poll(PATIENCE_S), f"the job hangs\n{self._log.read_text()}"
        failure, value = self._pipe.recv()
        assert failure is None, failure + self._log.read_text()
        return value


def _serve(pipe, log, prepare):
    os.setpgid(0, 0)
    gc.freeze()
    torch.set_num_threads(1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.stderr, sys.unraisablehook = sys.__stderr__, sys.__unraisablehook__
    potluck_log = logging.getLogger("potluck")
    potluck_log.propagate = False  # To the handler of last resort, as in a script, and not to pytest's.
    prepare()
    trainer, reply = Trainer(), (None, None)
    while True:
        pipe.send(reply)
        if not pipe.poll(10 * PATIENCE_S):  # The test has gone.
            return
        method, arguments = pipe.recv()
        try:
            reply = None, getattr(trainer, method)(*arguments)
        except BaseException:
            reply = traceback.format_exc(), None
