"""The copy of a loader's attributes that each epoch takes, and what a loader keeps between epochs."""

import copy
import pickle
import weakref

import pytest

import potluck
from potluck.loader.config.loader_config import LoaderConfig


def test_a_config_keeps_its_values_and_not_the_loader():
    loader = potluck.DataLoader(range(6), 2, num_workers=1, timeout=5)
    config, reference = LoaderConfig.of(loader), weakref.ref(loader)
    loader.timeout = 9
    del loader
    assert reference() is None
    assert (config.timeout, config.num_workers, config.samples_per_batch) == (5, 1, 2)


def test_attributes_that_change_between_epochs_apply_to_the_next():
    loader = potluck.DataLoader(range(4), 2, collate_fn=list)
    assert list(loader) == [[0, 1], [2, 3]]
    loader.num_workers, loader.prefetch_factor, loader.collate_fn = 1, 3, sum
    assert list(loader) == [1, 5]
    stats = loader.stats()
    assert (stats.samples, stats.workers, stats.prefetch_factor) == (8, 1, 3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copied_loader_is_a_job_of_its_own(duplicate):
    loader = potluck.DataLoader(range(4), 2, share="exact")
    list(loader)
    copied = duplicate(loader)
    next(iter(copied))
    assert (loader.stats().samples, copied.stats().samples) == (4, 2)
    assert copied._runtime.session.job not in (None, loader._runtime.session.job)
