"""A training script on a machine of the cluster. It runs the scenes that it is told to, one after another."""

import copy
import itertools
import json
import logging
import os
import sys
import time
import traceback
from typing import NamedTuple

import pytest
import torch
from PIL import Image
from torchvision import transforms

import potluck
from potluck.loader.autoscale import autoscaler
from tests.support.parity import describe

PATIENCE_S = 120
autoscaler._most_workers = lambda _: 1
said = []
logging.getLogger("potluck").addFilter(lambda record: said.append(record.getMessage()))


class Sample(NamedTuple):
    pixels: torch.Tensor
    index: int


class Photos(torch.utils.data.Dataset):
    """On slow storage. Like `Sample`, it is defined in the script, so the nodes can't import it."""

    def __init__(self, folder):
        self.paths = sorted(os.path.join(top, name) for top, _, names in os.walk(folder) for name in names)
        steps = [transforms.RandomResizedCrop(32), transforms.ToTensor(), transforms.Normalize(0.4, 0.2)]
        self.transform = transforms.Compose(steps)
        self.wait_s, self.bad = 0.01, None

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        time.sleep(self.wait_s)
        if index == self.bad:
            raise KeyError("a bad sample")
        return Sample(self.transform(Image.open(self.paths[index]).convert("RGB")), index)


class Job:
    """A loader with a cluster, beside one without."""

    def __init__(self, seed, cluster, **how):
        self.dataset = Photos(sys.argv[1])
        self._twin = copy.copy(self.dataset)
        self._twin.wait_s = 0

        def make(dataset, **more):
            generator = torch.Generator().manual_seed(seed)
            return potluck.DataLoader(
                dataset, 8, True, num_workers="auto", generator=generator, **how, **more
            )

        self.loader, self._alone = make(self.dataset, cluster=cluster), make(self._twin, share="none")

    def epoch(self, after_batch=lambda number: None):
        """Returns how many of its samples came from other nodes."""
        before, batches = self.loader.stats().remote_samples, []
        self._twin.bad = self.dataset.bad
        for number, batch in enumerate(self.loader):
            assert type(batch) is Sample
            batches.append(describe(batch))
            after_batch(number)
        assert batches == [describe(batch) for batch in self._alone]
        return self.loader.stats().remote_samples - before

    def until_helped(self):
        deadline = time.monotonic() + PATIENCE_S
        while self.epoch() < len(self.dataset) / 5:
            assert time.monotonic() < deadline, said


jobs = {}


def ask(request):
    print(json.dumps({"request": request}), flush=True)
    return json.loads(sys.stdin.readline())


def equal_batches():
    job = jobs["first"] = Job(0, "auto", on_error="skip")
    job.until_helped()
    assert job.loader.stats().remote_workers
    job.dataset.transform.transforms[0].size = (20, 24)
    job.dataset.bad = 7
    job.until_helped()
    assert job.loader.stats().skipped


def sharing(address):
    first = jobs["first"]
    for _ in range(2):
        first.epoch()
    before = ask("status")
    second = jobs["second"] = Job(1, address, persistent_workers=True)
    second.until_helped()
    after = ask("status")
    assert after["reused"] - before["reused"] > after["decoded"] - before["decoded"]
    assert after["jobs"] >= 2
    del jobs["first"], first
    ask("one job is left")


def abandoned_epoch():
    job = jobs["second"]
    for loader in (job.loader, job._alone):
        list(itertools.islice(loader, 3))
    job.until_helped()


def missing_file(folder):
    loader = potluck.DataLoader(Photos(folder), num_workers="auto", cluster="auto")
    with pytest.raises(
        RuntimeError, match=r"node machine1 \(198.18.0.2\).* lacks the dataset's file .*\.jpg"
    ):
        iter(loader)


def node_lost():
    job = jobs["second"]
    job.until_helped()
    job.epoch(lambda number: number == 3 and ask("kill the node"))
    assert job.epoch() == job.loader.stats().remote_workers == 0


def cluster_lost():
    job = jobs["second"]
    job.epoch(lambda number: number == 3 and ask("kill Ray"))
    deadline = time.monotonic() + PATIENCE_S
    while not any("the cluster is lost" in line for line in said):
        job.epoch()
        assert time.monotonic() < deadline, said
    assert job.epoch() == 0


if __name__ == "__main__":
    for line in sys.stdin:
        scene, *arguments = json.loads(line)
        try:
            globals()[scene](*arguments)
            assert "ray" not in sys.modules
            print(json.dumps({"failure": None}), flush=True)
        except BaseException:
            print(json.dumps({"failure": traceback.format_exc() + "\n".join(said)}), flush=True)
