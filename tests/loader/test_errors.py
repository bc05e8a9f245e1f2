"""Exceptions and timeouts."""

import threading

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import potluck
from tests.support.loader_datasets import Made, Noisy, draws, identity, wide
from tests.support.parity import assert_same
from tests.support.processes import wait_until


class TwoPartError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def failing(error):
    def make(index):
        sample = wide(index), *draws()
        if index in (2, 3, 6):
            raise error
        return sample

    return Made(make, 10)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "error", [ValueError("bad"), KeyError("key"), TwoPartError(1, 2), OSError("long" * 50_000)], ids=type
)
def test_iteration_goes_on_after_an_exception(workers, error):
    assert_same(lambda cls: cls(failing(error), 2, num_workers=workers), errors=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_stop_iteration_from_a_map_dataset_ends_the_loop(workers):
    assert_same(lambda cls: cls(failing(StopIteration()), 2, num_workers=workers))


def test_an_exception_carries_the_workers_traceback():
    with pytest.raises(ValueError, match="Caught ValueError in DataLoader worker process 1") as raised:
        list(potluck.DataLoader(failing(ValueError("bad")), 2, num_workers=2))
    assert "Original Traceback" in str(raised.value)
    assert "in make\n    raise error" in str(raised.value)


def test_an_exception_of_a_local_class_arrives_as_its_base():
    class LocalError(LookupError):
        pass

    with pytest.raises(LookupError, match="LocalError: bad"):
        list(potluck.DataLoader(failing(LocalError("bad")), num_workers=1))


@pytest.mark.parametrize("workers", [0, 1])
def test_samples_that_do_not_collate(workers):
    assert_same(
        lambda cls: cls(Made(lambda index: torch.rand(9000 + (index == 3))), 2, num_workers=workers),
        errors=True,
    )


def test_a_failing_worker_init_fn():
    assert_same(
        lambda cls: cls(Noisy(), num_workers=2, worker_init_fn=lambda worker: 1 / worker),
        errors=True,
        limit=2,
    )


def test_a_stream_that_cannot_start():
    class Closed(IterableDataset):
        def __iter__(self):
            raise OSError("closed")

    assert_same(lambda cls: cls(Closed(), num_workers=2), errors=True, limit=2)


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(("bad", "error"), [(threading.Lock, TypeError), (Unreadable, ValueError)])
def test_a_batch_that_cannot_travel_is_an_error_in_its_place(bad, error):
    dataset = Made(lambda index: (wide(index), bad() if index == 1 else None), 4)
    batches = iter(potluck.DataLoader(dataset, None, num_workers=1, collate_fn=identity))
    next(batches)
    with pytest.raises(error):
        next(batches)
    assert [int(values.max()) for values, _ in batches] == [2, 3]


@pytest.mark.parametrize("loader_class", [DataLoader, potluck.DataLoader])
def test_a_timeout_loses_no_batch(loader_class, tmp_path):
    dataset = Made(lambda index: wait_until((tmp_path / "go").exists, "it is released") and index, 3)
    batches = iter(loader_class(dataset, None, num_workers=1, timeout=0.1))
    with pytest.raises(RuntimeError, match=r"^DataLoader timed out after 0.1 seconds"):
        next(batches)
    (tmp_path / "go").touch()
    batches._timeout = 60
    assert list(batches) == [0, 1, 2]
