"""Which files are read ahead: those in the dataset's lists, and those that an index has opened before."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

import potluck
from tests.support.file_datasets import COUNT, Built, Listed, loading, pixels, write_files
from tests.support.parity import assert_same

pytestmark = pytest.mark.usefixtures("always")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("files"), suffixes=("jpg", "png"))


class Entries(Dataset):
    def __init__(self, entries, paths_of):
        self.labels, self.entries, self.paths_of = ["all"] * COUNT, entries, paths_of

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return [pixels(path) for path in self.paths_of(self.entries[index])]


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def read_ahead(dataset, **options):
    loader = potluck.DataLoader(dataset, 8, shuffle=True, num_workers=1, **options)
    list(loader)
    return loader.stats().read_ahead


STEMS = [f"{number:03}" for number in range(COUNT)]
LISTS = {
    "names": lambda: Entries([f"{stem}.jpg" for stem in STEMS], lambda name: [os.path.join("all", name)]),
    "array": lambda: Entries(np.array(STEMS), lambda stem: [f"./all/{stem}.jpg"]),
    "dicts": lambda: Entries([{"id": 1, "at": Path(f"all/{it}.jpg")} for it in STEMS], lambda it: [it["at"]]),
    "subset": lambda: Subset(Listed("."), torch.randperm(COUNT)),
    "wrapper": lambda: Wrapper(Listed(".")),
}


@pytest.mark.parametrize("kind", LISTS)
def test_a_list_gives_the_files_in_the_first_epoch(root, kind, monkeypatch):
    monkeypatch.chdir(root)
    assert read_ahead(LISTS[kind](), share="none") == COUNT - 2


def test_one_entry_may_give_several_files(root):
    dataset = Entries(STEMS, lambda stem: [f"{root}/all/{stem}.jpg", f"{root}/all/{stem}.png"])
    assert assert_same(loading(dataset), epochs=1).stats().read_ahead == 2 * (COUNT - 2)


def test_each_part_of_a_concatenation_has_its_own_list(root):
    dataset = ConcatDataset([Listed(root), Listed(root, suffix="png")])
    assert assert_same(loading(dataset), epochs=1).stats().read_ahead >= 2 * COUNT - 4


def test_built_paths_are_known_in_the_next_epoch_and_to_another_job(root):
    loader = assert_same(loading(Built(root, ("jpg", "png"))))
    assert loader.stats().read_ahead == 2 * (COUNT - 2)
    assert read_ahead(Subset(Built(root, ("jpg", "png")), range(8, 40))) == 2 * 30
    assert read_ahead(Built(root / "all/..", ("jpg", "png"))) == 0  # To Potluck, that is another dataset.


def test_wrong_guesses_change_nothing_and_end_the_guessing(tmp_path):
    class Random(Built):
        def __getitem__(self, index):
            return super().__getitem__(random.randrange(COUNT))

    loader = assert_same(loading(Random(write_files(tmp_path), count=160)))
    assert any("the samples open other files than were expected" in it for it in loader.stats().left_alone)


def test_an_index_of_the_users_class_is_unpickled_once(root):
    class Unpickling(Listed):
        def __getitem__(self, index):
            return super().__getitem__(index), len(UNPICKLED)

    batches = [[0, 1, 2, 3], *([Noted(number), number + 1] for number in range(4, 20, 2))]
    assert_same(lambda cls: cls(Unpickling(root), batch_sampler=batches, num_workers=1), epochs=1)


UNPICKLED = []


def _unpickle(number):
    UNPICKLED.append(number)
    return number


class Noted(int):
    def __reduce__(self):
        return _unpickle, (int(self),)
