"""Loaders with "auto" workers under a test's control, and datasets that spawned workers can import."""

import multiprocessing
import os
import time

import psutil
from torch.utils.data import get_worker_info

import potluck
from potluck.loader.autoscale.controller import Controller
from potluck.machine.timeouts import timeouts
from tests.support.loader_datasets import draws


class ManualController:
    """Replaces every controller's decisions by the test's own."""

    def __init__(self, monkeypatch):
        self.workers, self.prefetch = 2, 2

        def decide(controller, *_):
            controller.workers, controller.prefetch = self.workers, self.prefetch

        monkeypatch.setattr(Controller, "decide", decide)
        monkeypatch.setattr(timeouts, "autoscale_s", 0.002)
        monkeypatch.setattr(timeouts, "autoscale_calm_s", 0.002)

    def choose(self, workers, prefetch=2):
        self.workers, self.prefetch = workers, prefetch


def auto_loader(dataset, batch_size=None, **options):
    return potluck.DataLoader(dataset, batch_size, num_workers="auto", **options)


class Tagged:
    """Each sample tells the state of its worker's copy of the dataset, and who made it."""

    def __init__(self, length=1 << 30, delay_s=0.002):
        self.length, self.delay_s, self.state, self.told = length, delay_s, 0, None

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.delay_s)
        info = get_worker_info()
        who = {
            "pid": os.getpid(),
            "id": info.id,
            "of": info.num_workers,
            "seed": info.seed,
            "told": self.told,
        }
        return {"index": index, "state": self.state, "draws": draws(), **who}


def tell(number):
    get_worker_info().dataset.told = number


def read_until(batches, condition, what, seconds=60):
    """The batches up to where `condition(batches)` holds."""
    read, deadline = [next(batches)], time.monotonic() + seconds
    while not condition(read):
        assert time.monotonic() < deadline, f"timed out reading until {what}"
        read.append(next(batches))
    return read


def pids(samples):
    return {sample["pid"] for sample in samples}


def family():
    """The processes that loaders have started, and theirs."""
    children = []
    for child in multiprocessing.active_children():
        try:
            children += [child.pid, *(p.pid for p in psutil.Process(child.pid).children(recursive=True))]
        except psutil.NoSuchProcess:
            continue
    return set(children)
