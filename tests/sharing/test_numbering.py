"""Numbering and seeding samples. They are hints, so no dataset that torch can load may trip over them."""

import itertools
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, RandomSampler, Subset, SubsetRandomSampler

import potluck
from potluck.client import control
from potluck.loader.epoch.numbering import SampleNumbering
from potluck.loader.epoch.seeding import Seeder, index_id
from tests.support.neighbours import FILES, Backwards, numbered_folder


class Echo(Dataset):
    def __init__(self, length, **attributes):
        self.length = length
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return repr(index)


def numbers_of(dataset):
    return SampleNumbering(dataset).numbers(np.arange(len(dataset))).tolist()


def test_the_same_file_has_the_same_number_however_it_is_reached(root, tmp_path):
    (tmp_path / "link").symlink_to(root)
    folder, backwards = numbered_folder(tmp_path / "link"), Backwards(root)
    parts = [Subset(folder, torch.tensor([7, 3])), Subset(folder, []), Subset(backwards, np.array([0, 9]))]
    for dataset in (folder, backwards, Subset(ConcatDataset(parts), (3, 0, 2, 1))):
        assert SampleNumbering(dataset).hint == SampleNumbering(folder).hint
        assert numbers_of(dataset) == [int(dataset[index][1]) for index in range(len(dataset))]


def test_a_long_list_of_files_is_named_and_numbered_without_reading_it_all(tmp_path):
    class Counted(str):
        def __str__(self):
            read.append(self)
            return self[:]

    read, count = [], 100_000
    paths = [Counted(tmp_path / f"{number:06}") for number in range(count)]
    (tmp_path / "000000").touch()
    ascending, mixed = Echo(count, paths=paths), Echo(count, paths=[paths[0], *paths[:0:-1]])
    assert numbers_of(ascending) == list(range(count))
    assert 0 < len(read) < count / 50
    assert numbers_of(mixed) == [0, *range(count - 1, 0, -1)]
    assert SampleNumbering(mixed).hint == SampleNumbering(ascending).hint != SampleNumbering(Echo(count)).hint


def test_a_folder_whose_list_was_cut_is_known_by_the_files_that_are_left(root):
    halves = [numbered_folder(root) for _ in range(2)]
    halves[0].samples, halves[1].samples = halves[0].samples[: FILES // 2], halves[1].samples[FILES // 2 :]
    assert SampleNumbering(halves[0]).hint != SampleNumbering(halves[1]).hint


def test_a_batch_from_thousands_of_parts_visits_only_its_own():
    samples = SampleNumbering(ConcatDataset([Echo(3) for _ in range(2000)]))
    with mock.patch.object(samples, "_unwrap", wraps=samples._unwrap) as unwrap:
        assert samples.numbers(np.array([5999, 0, 301, 300])).tolist() == [5999, 0, 301, 300]
    assert unwrap.call_count == 4


ODD_DATASETS = {
    "pairs for indices": lambda: Subset(Echo(9), [(n, 1) for n in range(9)]),
    "names for indices": lambda: Subset(Echo(9), list("abcdefghi")),
    "huge indices": lambda: Subset(Echo(9), [10**30 + n for n in range(9)]),
    "repeated indices": lambda: Subset(Echo(9), [1, 2, 1]),
    "negative indices": lambda: Subset(Echo(9), [-1, -2, 0]),
    "a path and then any text": lambda: Echo(3, lines=[__file__, "\0", "\udcff\ud800"]),
    "a few of endless samples": lambda: Subset(Echo(sys.maxsize), range(9)),
}


@pytest.mark.parametrize("name", ODD_DATASETS)
def test_an_odd_dataset_gives_its_samples(name):
    dataset = ODD_DATASETS[name]()
    loader = potluck.DataLoader(dataset, 100, shuffle=True, share="order")
    assert sorted(itertools.chain(*loader)) == sorted(dataset[index] for index in range(len(dataset)))


def added_up_in_a_loop():
    return sum((Echo(1) for _ in range(600)), Echo(1))


def test_datasets_added_up_in_a_loop_are_numbered():
    assert numbers_of(added_up_in_a_loop()) == list(range(601))


def test_datasets_added_up_in_a_loop_are_loaded():
    assert next(iter(potluck.DataLoader(added_up_in_a_loop(), 2, share="none"))) == ["0", "0"]


@pytest.mark.parametrize("length", [200_000_000, sys.maxsize])
def test_a_few_samples_of_an_enormous_dataset_cost_little_and_keep_the_server(home, caplog, length):
    loader = potluck.DataLoader(Echo(length), 4, sampler=SubsetRandomSampler(range(9)), share="order")
    tracemalloc.start()
    try:
        assert sorted(itertools.chain(*loader)) == list("012345678")
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    assert (len(control.status(home).jobs), caplog.messages) == (1, [])


def test_an_epoch_under_way_holds_less_than_torchs_list_of_indices():
    dataset, held = Echo(100_000), []
    for loader_class, how in [(torch.utils.data.DataLoader, {}), (potluck.DataLoader, {"share": "order"})]:
        next(iter(loader_class(Echo(9), shuffle=True, **how)))
        tracemalloc.start()
        try:
            next(iterator := iter(loader_class(dataset, 8, sampler=RandomSampler(dataset), **how)))
            held.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
        del iterator
    assert held[1] < held[0]


@pytest.mark.parametrize(
    "indices", [[1, 2], torch.tensor([1, 2]), np.array([1, 2], np.uint8), [1, np.int64(2)]]
)
def test_the_dataset_gets_the_samplers_own_objects(indices):
    loader = potluck.DataLoader(Echo(3), 2, sampler=SubsetRandomSampler(indices), share="order")
    assert sorted(*loader) == sorted(map(repr, indices))


@pytest.mark.parametrize("size", [0, 10])
def test_a_seed_depends_on_the_salt_the_index_and_its_occurrence_alone(size):
    names = [index_id(index) for index in (3, torch.tensor(3), -3, "3", (3, 1), 4)]
    together, seeder = Seeder((1, 0, 0), 10).seeds(names).samples, Seeder((1, 0, 0), size)
    apart = [seeder.seeds([names[place]]).samples[0] for place in (5, 4, 3, 2, 0, 1)]
    assert apart == [together[place] for place in (5, 4, 3, 2, 0, 1)]
    assert len({*together, *Seeder((1, 0, 1), size).seeds(names).samples}) == 12
