"""Fixtures for the tests of what runs inside a fetch.

Every test run loads this file, so a fixture imports torch, and whatever needs it, only when it is used.
"""

import math
import os
import time

import pytest

from potluck.machine import filesystems
from potluck.machine.timeouts import timeouts
from tests.support.files import write_image_folder
from tests.support.processes import wait_until


@pytest.fixture
def replace_in_fetchers(monkeypatch):
    """A function that sets a field of the `FetchEnvironment` for this test."""
    from potluck.loader.fetch.environment import environment

    return lambda name, value: monkeypatch.setattr(environment, name, value)


@pytest.fixture
def only_decodes_pooled(replace_in_fetchers):
    """Keep nodes out of the pool. They are chosen by measured costs, so a test's counts would vary."""
    from tests.support.stores import StoreWithoutProfiles

    replace_in_fetchers("open_store", lambda ticket: ticket and StoreWithoutProfiles(ticket))


@pytest.fixture
def filled_at_once(monkeypatch):
    """Have a first pass publish all that it computes, however large."""
    monkeypatch.setattr("potluck.client.store._FIRST_ALLOWANCE", math.inf)


@pytest.fixture
def same_through(replace_in_fetchers, monkeypatch):
    """A function that compares the two loaders, with a `HarshStore` for the pool, and returns the stats."""
    from tests.support.parity import assert_same

    monkeypatch.setenv("POTLUCK_MEMORY", "0")  # So that no server is started.

    def run(store, dataset, batch_size=1, collate_fn=None, epochs=1, **how):
        replace_in_fetchers("open_store", lambda ticket: store)
        loader = assert_same(
            lambda cls: cls(dataset, batch_size, collate_fn=collate_fn), epochs=epochs, **how
        )
        assert (store.pins, store.claims) == (0, set())
        return loader.stats()

    return run


@pytest.fixture
def warmed(same_through):
    """A function that returns a store from which a job with seed 0 takes a node for each sample."""
    from tests.support.stores import HarshStore, last_node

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
    from torchvision.datasets import folder

    from potluck.context.fetch import current

    names = []

    def spy(path, mode):
        if current.fetch:
            names.append(os.path.basename(path))
        return open(path, mode)

    monkeypatch.setattr(folder, "open", spy, raising=False)
    return names
