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


class Fuse:
    """Each of the `keys` brings on `fault` so many times, in whichever process."""

    def __init__(self, folder, keys, times=1, fault=be_killed):
        self.folder, self.keys, self.times, self.fault = (
            Path(tempfile.mkdtemp(dir=folder)),
            keys,
            times,
            fault,
        )

    def __call__(self, key):
        for count in range(self.times if key in self.keys else 0):
            try:
                with open(self.folder / f"{key}-{count}", "x") as file:
                    file.write(str(os.getpid()))
            except FileExistsError:
                continue
            self.fault()

    @property
    def victims(self):
        return [int(file.read_text()) for file in self.folder.iterdir()]


class Deadly(Noisy):
    """It has made its draws when the fuse blows, so they must be made again."""

    def __init__(self, fuse=None, length=24):
        super().__init__(length)
        self.fuse = fuse

    def __getitem__(self, index):
        sample = self.make(index)
        if self.fuse:
            self.fuse(index)
        return sample

    def make(self, index):
        index, epoch, _, *draws = super().__getitem__(index)
        return index, epoch, wide(index) + draws[0][0], *draws
