"""`potluck.install()`, with names, classes and loaders from before it."""

import copy
import gc
import inspect
import pickle
import sys

import torch
from common import assert_equal, epochs, images, notices
from torch.utils.data import DataLoader

import potluck
from tests.support.programs import serve_checks

OPTIONS = {"batch_size": 5, "shuffle": True, "num_workers": 1}


class Early(DataLoader):
    """Its `device` and `on_error` are its own."""

    deleted = []  # noqa: RUF012

    def __init__(self, dataset, **options):
        self.on_error = print
        DataLoader.__init__(self, dataset, **options)

    @property
    def device(self):
        return "meta"

    def __del__(self):
        type(self).deleted.append(id(self))


def assert_ours(loader):
    assert isinstance(loader, potluck.DataLoader)
    assert_equal(epochs(loader), EXPECTED)
    assert loader.stats().reused >= 24


def check_a_name_imported_earlier():
    assert_ours(DataLoader(images(), **OPTIONS))
    assert DataLoader(images(), num_workers="auto", share="order").share == "order"
    assert "persistent_workers" in inspect.signature(DataLoader).parameters


def check_a_subclass_keeps_its_class_and_its_names():
    loader = Early(images(), **OPTIONS)
    assert_ours(loader)
    gc.collect()
    assert (type(loader), loader.device, loader.on_error, Early.deleted) == (Early, "meta", print, [])
    assert_ours(pickle.loads(pickle.dumps(loader)))
    assert_equal(epochs(copy.copy(loader)), EXPECTED)


def check_a_later_subclass_with_persistent_workers():
    class Late(DataLoader[int]):
        def __iter__(self):
            yield from super().__iter__()

    class Later(Late):
        pass

    loader = Later(images(), persistent_workers=True, **OPTIONS)
    loader.device = "meta"
    assert_equal(epochs(loader), PERSISTENT)
    assert loader.stats().reused >= 24


def check_earlier_loaders_stay_torchs():
    assert type(PLAIN) is DataLoader
    for loader in (PLAIN, SUBCLASSED):
        assert type(iter(loader)).__module__ == DataLoader.__module__
        assert_equal(epochs(loader), EXPECTED)


def check_tune_measures_a_torch_loader():
    class Telling(torch.utils.data.Dataset):
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            assert not any("/potluck/loader/fetch/" in frame.filename for frame in inspect.stack(0))
            return index

    vars(loader := copy.copy(PLAIN))["dataset"] = Telling()
    potluck.tune(loader, search="grid", max_workers=0, trial_seconds=0.05)


def check_a_loader_with_its_own_iterators_is_named():
    from torchdata.stateful_dataloader import StatefulDataLoader

    with notices() as said:
        assert len(list(StatefulDataLoader(range(4)))) == 4
    assert said == ["potluck: StatefulDataLoader runs without Potluck, because it has iterators of its own."]


def rank(_):
    assert type(DataLoader(range(4))).__module__.startswith("potluck.")


def check_a_spawned_rank():
    torch.multiprocessing.spawn(rank)


def check_no_framework_is_imported():
    assert not {"accelerate", "datasets", "lightning", "timm", "transformers"} & sys.modules.keys()


if __name__ == "__main__":
    PLAIN, SUBCLASSED = DataLoader(images(), **OPTIONS), Early(images(), **OPTIONS)
    EXPECTED = epochs(PLAIN)
    PERSISTENT = epochs(DataLoader(images(), persistent_workers=True, **OPTIONS))
    potluck.install()
    potluck.install()
    serve_checks(lambda name: globals()[f"check_{name}"]())
