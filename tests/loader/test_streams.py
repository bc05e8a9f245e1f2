"""Iterable datasets and data pipes."""

import itertools

import pytest
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

import potluck
from tests.support.loader_datasets import Stream, draws
from tests.support.parity import assert_same

MODES = pytest.mark.parametrize(
    "mode",
    [{}, {"num_workers": 3}, {"num_workers": 2, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent"],
)


@MODES
@pytest.mark.parametrize(("size", "drop_last"), [(None, False), (3, False), (3, True)])
def test_workers_with_streams_of_different_lengths(mode, size, drop_last):
    assert_same(lambda cls: cls(Stream(), size, drop_last=drop_last, **mode))


@MODES
def test_an_empty_stream(mode):
    assert_same(lambda cls: cls(Stream((0, 0, 0)), 2, **mode))


@MODES
def test_an_endless_stream_restarts(mode):
    assert_same(lambda cls: cls(Stream([10**9] * 3), 2, **mode), limit=5, epochs=3)


def test_persistent_workers_restart_after_one_has_run_dry():
    class Counting(Stream):
        def __iter__(self):
            return (sample[:2] for sample in super().__iter__())

    assert_same(lambda cls: cls(Counting((1, 20)), num_workers=2, persistent_workers=True), limit=4, epochs=3)


@MODES
def test_a_stream_goes_on_after_an_exception(mode):
    class Failing(IterableDataset):
        def __iter__(self):
            return map(lambda number: (1 / (number - 3), *draws()), range(9))  # noqa: C417

    assert_same(lambda cls: cls(Failing(), 2, **mode), errors=True)


def test_out_of_order_streams_lose_nothing():
    loader = potluck.DataLoader(Stream(), None, num_workers=3, in_order=False)
    expected = [[worker, n] for worker, length in enumerate(loader.dataset.lengths) for n in range(length)]
    assert sorted(sample[:2] for sample in loader) == expected


@pytest.mark.parametrize("loader_class", [DataLoader, potluck.DataLoader])
def test_a_stream_longer_than_it_says_warns(loader_class):
    class Sized(Stream):
        def __len__(self):
            return 7

    loader = loader_class(Sized(), num_workers=2)
    assert len(loader) == 7
    with pytest.warns(UserWarning, match="Length of IterableDataset .* was reported to be 7") as caught:
        assert sum(1 for _ in loader) == 9
    assert sum("Length of" in str(warning.message) for warning in caught) == 2


@MODES
@pytest.mark.parametrize("shuffle", [None, False])
def test_an_iterable_pipe_is_shuffled_and_sharded(mode, shuffle):
    loader = assert_same(
        lambda cls: cls(IterableWrapper(range(20)).shuffle().sharding_filter(), 3, shuffle, **mode), epochs=3
    )
    assert sorted(itertools.chain.from_iterable(batch.tolist() for batch in loader)) == list(range(20))


@MODES
def test_a_map_pipe(mode):
    assert_same(lambda cls: cls(SequenceWrapper(range(10)).map(float), 3, True, **mode))
