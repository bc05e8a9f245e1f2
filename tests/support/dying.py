"""Datasets that end or hang their workers, importable by spawned ones."""

import os
import signal
import tempfile
import threading
from pathlib import Path

from tests.support.loader_datasets import Noisy, wide


def be_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    threading.Event().wait()


class Fault:
    """Called with one of the `keys`, it runs `action`: so many times for each key, over all processes."""

    def __init__(self, folder, keys, times=1, action=be_killed):
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.keys, self.times, self.action = keys, times, action

    def __call__(self, key):
        for count in range(self.times if key in self.keys else 0):
            try:
                with open(self.folder / f"{key}-{count}", "x") as file:
                    file.write(str(os.getpid()))
            except FileExistsError:
                continue
            self.action()

    @property
    def victims(self):
        return [int(file.read_text()) for file in self.folder.iterdir()]


class Deadly(Noisy):
    """A dataset that calls a `Fault` with each index, after the draws, so that they must be made again."""

    def __init__(self, fault=None, length=24):
        super().__init__(length)
        self.fault = fault

    def __getitem__(self, index):
        sample = self.make(index)
        if self.fault:
            self.fault(index)
        return sample

    def make(self, index):
        index, epoch, _, *draws = super().__getitem__(index)
        return index, epoch, wide(index) + draws[0][0], *draws
