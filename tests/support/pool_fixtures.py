import os
import threading
import time

import pytest
from torchvision.datasets import folder

from potluck.client.job import Job
from potluck.client.store import PoolStore, Ticket
from potluck.context.fetch import current
from potluck.context.profiler import ChainProfiler
from potluck.loader.fetch import fetcher
from potluck.machine import filesystems
from potluck.machine.timeouts import timeouts
from tests.support.files import write_image_folder
from tests.support.parity import assert_same
from tests.support.processes import wait_until
from tests.support.stores import HarshStore, last_node


@pytest.fixture
def only_decodes_pooled(monkeypatch):
    """The server hears of no steps. Nodes split and skip runs as measured costs say, so counts would vary."""
    monkeypatch.setattr(PoolStore, "survey", lambda self, chains, wait: None)


@pytest.fixture
def same_through(home, monkeypatch):
    """Compares the two loaders, with a `HarshStore` for the pool and no server. Gives Potluck's totals."""
    monkeypatch.setattr(Job, "begin_epoch", lambda *_: Ticket(home, "job", "data", True))
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # Idle threads outlast other tests.

    def run(store, dataset, batch_size=1, collate_fn=None, epochs=1, **how):
        monkeypatch.setattr(fetcher, "PoolStore", lambda ticket: store)
        loader = assert_same(
            lambda cls: cls(dataset, batch_size, collate_fn=collate_fn), epochs=epochs, **how
        )
        assert (store.pins, store.claims) == (0, set())
        return loader.stats()

    return run


@pytest.fixture
def warmed(same_through):
    """Makes a store from which a job with seed 0 takes a node for each sample."""

    def run(dataset, choose=last_node, **how):
        store = HarshStore(choose)
        assert [same_through(store, dataset, **how).steps_reused for _ in range(3)][-1] >= len(dataset)
        return store

    return run


@pytest.fixture(scope="session")
def few_photos(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("few"), 6, 60, 45)


@pytest.fixture
def few_paths(few_photos):
    return sorted(few_photos.glob("*/*"))


@pytest.fixture
def settle(monkeypatch):
    """Writes files back and waits until their status is trusted, which here takes a few clock ticks."""
    monkeypatch.setattr(timeouts, "file_settle_s", 0.03)

    def wait(paths):
        for path in paths:
            with path.open("rb") as file:
                os.fdatasync(file)
                if filesystems.local_mount_id(file.fileno()) is None:
                    pytest.skip("no status proves a file's content on this kernel or file system")
        changed = max(path.stat().st_ctime for path in paths)
        wait_until(lambda: time.time() > changed + 2 * timeouts.file_settle_s, "the files have settled")
        return paths

    return wait


@pytest.fixture
def parsed(monkeypatch):
    """The names of the files that torchvision's own loader has opened for Potluck."""
    names = []

    def spy(path, mode):
        if current.fetch:
            names.append(path.rpartition("/")[2])
        return open(path, mode)

    monkeypatch.setattr(folder, "open", spy, raising=False)
    return names


@pytest.fixture
def untimed(monkeypatch):
    """A worker times its first samples, and parses their files for that. Here, only until it has a plan."""
    monkeypatch.setattr(
        ChainProfiler, "lets_pass", lambda self: getattr(current.fetch.store, "surveyed", True)
    )
