"""Whole epochs with `cluster`, against a stand-in for the relay and its node that lives in this process."""

import array
import functools
import itertools
import mmap
import os
import pickle
import random
import socket
import weakref
from collections import deque

import numpy as np
import pytest
import torch
from torchvision import datasets, transforms

import potluck
from potluck.client import control
from potluck.cluster import bundle, serialise
from potluck.cluster import messages as m
from potluck.cluster.sample_maker import SampleMaker
from potluck.context.counters import Counters
from potluck.loader.autoscale import autoscaler
from potluck.loader.epoch.seeding import generators_restored
from potluck.loader.fetch.fetcher import WHOLE
from potluck.machine.linux import anonymous_file
from tests.support.parity import describe

pytest.importorskip("cloudpickle")


class FakeRelay:
    """Its node makes every other sample, from the bundle alone."""

    tasks_before_death = None

    def __init__(self, address):
        self.lost, self.is_connected = None, True
        self._replies = deque([m.ClusterStatus(actors=1, available=1)])
        self._deliveries = itertools.count()

    def send(self, request, files=()):
        if isinstance(request, m.SetDataset):
            given = pickle.loads(os.pread(files[0], 1 << 24, 0))
            self._maker, self._queue = SampleMaker(pickle.loads(given.code)[0], given.batched), files[1]
        elif isinstance(request, m.AskActors):
            self._replies.append(m.ClusterStatus(actors=1, available=1))
        elif isinstance(request, m.RemoteTask):
            if next(self._deliveries) == self.tasks_before_death:
                self.give_up("it has died")
            if not self.lost:
                self._enqueue([request.queued, *m.pack_attachment(self._parts(request))])

    def _parts(self, task):
        positions = [WHOLE] if task.is_whole else range(0, len(task.names), 2)
        try:
            with generators_restored():
                samples = self._maker.make(task.task, positions, Counters())
        except KeyError:
            return []
        return [
            m.RemoteSamples(
                "n", "n", serialise.packed((samples, len(samples), Counters(decoded=len(samples))))
            )
        ]

    def _enqueue(self, pieces):
        with (
            open(anonymous_file("test", 0), "wb") as file,
            socket.socket(fileno=os.dup(self._queue)) as queue,
        ):
            file.writelines(pieces)
            file.flush()
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file.fileno()]))
            queue.sendmsg([b"\0"], [rights])

    def receive(self):
        return self._replies.popleft() if self._replies and not self.lost else None

    def await_checks(self):
        return m.Checked(1, [])

    def give_up(self, reason):
        self.lost = reason


@pytest.fixture(autouse=True)
def fake_relay(monkeypatch):
    monkeypatch.setattr("potluck.cluster.connection.RelayHandle", FakeRelay)
    monkeypatch.setattr(autoscaler, "_most_workers", lambda _: 1)


class Rows:
    offset, bad = 0, None

    def __len__(self):
        return 48

    def __getitem__(self, index):
        if index == self.bad:
            raise KeyError("a bad sample")
        return int(index) + self.offset, random.random(), torch.rand(2, 3).T


class Together(Rows):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def loader_of(dataset, cluster, **how):
    how = {"batch_size": 2, "share": "none", "generator": torch.Generator().manual_seed(0), **how}
    return potluck.DataLoader(dataset, num_workers="auto", cluster=cluster, **how)


def assert_as_alone(story):
    """`story` gets a maker of loaders, and returns its last loader and all that it saw."""
    (_, expected), (loader, seen) = (story(functools.partial(loader_of, cluster=c)) for c in (None, "auto"))
    assert describe(seen) == describe(expected)
    assert loader.stats().remote_samples


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        (Rows, {"shuffle": True, "on_error": "skip"}),
        pytest.param(Rows, {"batch_size": None, "on_error": "skip"}, marks=pytest.mark.slow),
        pytest.param(Together, {"on_error": "skip", "persistent_workers": True}, marks=pytest.mark.slow),
        pytest.param(Rows, {"sampler": torch.arange(8, 48)}, marks=pytest.mark.slow),
        pytest.param(Rows, {"shuffle": True, "on_error": "skip", "share": "all"}, marks=pytest.mark.slow),
    ],
)
def test_overlapping_epochs_each_keep_their_own_dataset(kind, how, home):
    def story(make):
        if home.path("sock").exists():  # Or the second loader would join the first one's group.
            control.stop(home)
        (dataset := kind()).bad = 7
        loader = make(dataset, **how)
        seen = list(itertools.islice(first := iter(loader), 3))
        dataset.offset = 100
        return loader, seen + list(zip(loader, first, strict=False))

    assert_as_alone(story)


def test_decodes_on_a_node_count_for_the_job_and_not_for_this_machine(home, image_folder):
    photos = datasets.ImageFolder(image_folder, transforms.PILToTensor())
    list(loader := loader_of(photos, "auto", share="exact", collate_fn=len))
    stats = loader.stats()
    assert stats.remote_samples
    assert 0 < control.status(home).decoded <= stats.decoded - stats.remote_samples


def test_the_tasks_of_a_relay_that_dies_are_made_here(monkeypatch, caplog):
    monkeypatch.setattr(FakeRelay, "tasks_before_death", 12)

    def story(make):
        return (loader := make(Rows(), prefetch_factor=1)), list(loader)

    assert_as_alone(story)
    assert "the cluster is lost, because it has died" in caplog.text


def test_a_dataset_that_stops_being_picklable_does_not_end_the_training(caplog):
    def story(make):
        seen = list(loader := make(dataset := Rows()))
        dataset.offset, dataset.handle = 100, (row for row in range(3))
        return loader, seen + list(loader)

    assert_as_alone(story)
    assert "goes on without its cluster" in caplog.text


def test_workers_do_not_inherit_the_pickled_dataset(monkeypatch):
    alive, pack = weakref.WeakValueDictionary(), bundle.packed
    monkeypatch.setattr(bundle, "packed", lambda *given: alive.setdefault(0, memoryview(pack(*given))))
    assert list(loader_of(range(2), "auto", collate_fn=lambda _: len(alive))) == [0]


class Relabelled(Rows):
    def __init__(self, labels):
        self.labels = labels

    def __getitem__(self, index):
        return int(self.labels[index])


@pytest.mark.parametrize(
    "shared", [lambda: torch.zeros(48).share_memory_(), lambda: np.frombuffer(mmap.mmap(-1, 48), np.uint8)]
)
def test_labels_that_change_in_shared_memory_reach_every_sample(shared, caplog):
    def story(make):
        seen = list(loader := make(Relabelled(labels := shared()), persistent_workers=True))
        seen += loader
        assert "shared memory" not in caplog.text
        labels[[10, 20]] = 1
        return loader, seen + list(loader)

    assert_as_alone(story)
    assert "in shared memory that has changed" in caplog.text


class Staged(Rows):
    stage = mmap.mmap(-1, 1)

    def __getitem__(self, index):
        return self.stage[0] if torch.utils.data.get_worker_info() else 0  # The node sees no change.


def test_persistent_workers_check_a_node_again_in_each_epoch():
    def story(make):
        Staged.stage[0] = 0
        seen = list(loader := make(Staged(), persistent_workers=True))
        Staged.stage[0] = 1
        return loader, seen + list(loader)

    assert_as_alone(story)


class Repeating:
    position = 0

    def __iter__(self):
        while self.position < 48:
            self.position += 1
            yield self.position % 4

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_a_state_saved_alone_resumes_with_a_cluster():
    part = torch.utils.data.Subset(Rows(), range(4))
    batches = iter(alone := loader_of(part, None, sampler=Repeating()))
    list(itertools.islice(batches, 5))
    (helped := loader_of(part, "auto", sampler=Repeating())).load_state_dict(alone.state_dict())
    assert describe(list(helped)) == describe(list(batches))


def test_a_loaded_state_outlasts_a_cluster_that_fails_its_checks(monkeypatch):
    batches = iter(first := loader_of(Rows(), None, shuffle=True))
    next(batches)
    state = first.state_dict()
    (second := loader_of(Rows(), "auto", shuffle=True)).load_state_dict(state)
    replies = iter([m.Checked(0, ["It lacks a file."]), m.Checked(1, [])])
    monkeypatch.setattr(FakeRelay, "await_checks", lambda _: next(replies))
    with pytest.raises(RuntimeError, match="no node that can help"):
        iter(second)
    assert describe(list(second)) == describe(list(batches))
