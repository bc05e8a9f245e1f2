"""What Potluck adds to the class, and what scripts do with a loader besides iterating."""

import copy
import pickle

import pytest
import torch

import potluck
from tests.support.loader_datasets import Made, Noisy, Stream, identity
from tests.support.parity import assert_same


@pytest.mark.parametrize("share", ["", "Exact", "yes", True, 1, ["exact"]], ids=repr)
def test_a_bad_share_names_the_allowed_values(share):
    with pytest.raises(ValueError, match=r"^share must be one of 'exact', .*'none', but got"):
        potluck.DataLoader(Noisy(), share=share)


@pytest.mark.parametrize(
    ("name", "allowed"),
    [("POTLUCK_SHARE", "'exact'"), ("POTLUCK_DISABLE", "1 or 0"), ("POTLUCK_MEMORY", "%")],
)
def test_a_bad_variable_is_named_with_the_allowed_values(name, allowed, monkeypatch):
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(ValueError, match=f"{name}.*{allowed}"):
        potluck.DataLoader(Noisy())


@pytest.mark.parametrize(
    ("variable", "argument", "expected"),
    [("", None, "exact"), (' "None" ', None, "none"), ("none", "exact", "exact"), ("exact", "none", "none")],
)
def test_share_decides_whether_there_is_a_server(variable, argument, expected, home, monkeypatch):
    monkeypatch.setenv("POTLUCK_SHARE", variable)
    loader = potluck.DataLoader(Noisy(), share=argument)
    list(loader)
    assert (loader.share, home.path("sock").exists()) == (expected, expected == "exact")


@pytest.mark.parametrize("workers", [0, 1])
def test_disabled_it_is_torchs_own_loader(workers, home, monkeypatch):
    monkeypatch.setenv("POTLUCK_DISABLE", "1")
    monkeypatch.setenv("POTLUCK_MEMORY", "not read")
    loader = potluck.DataLoader(Made(identity), None, num_workers=workers, share="exact")
    assert type(iter(loader)).__module__ == "torch.utils.data.dataloader"
    assert list(loader) == list(range(8))
    assert not home.path("sock").exists()


@pytest.mark.parametrize("workers", [0, 2])
def test_stats_are_totals(workers, image_folder):
    from torchvision import datasets, transforms

    chain = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])
    loader = potluck.DataLoader(
        datasets.ImageFolder(image_folder, chain), 5, num_workers=workers, share="exact"
    )
    before = loader.stats()
    assert len([*loader, *loader]) == 10
    after = loader.stats()
    assert (before.samples, before.decoded, before.reused, before.waited_s) == (0, 0, 0, 0)
    assert (after.samples, after.decoded + after.reused) == (48, 48)
    assert after.reused > 0
    assert after.waited_s > 0
    assert (after.workers, after.prefetch_factor) == (workers, 2 if workers else None)


@pytest.mark.parametrize("size", [None, 4])
def test_stats_count_a_streams_samples(size):
    loader = potluck.DataLoader(Stream((7, 2)), size, num_workers=2)
    list(loader)
    assert loader.stats().samples == 9


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_loader_can_be_copied(duplicate, monkeypatch):
    def build(cls):
        loader = cls(Noisy(), 3, True, num_workers=1)
        list(loader)
        return duplicate(loader)

    monkeypatch.delenv("POTLUCK_SHARE")
    copied = assert_same(build)
    assert (type(copied), copied.share) == (potluck.DataLoader, "exact")


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterator_does_not_pickle(workers):
    with pytest.raises(NotImplementedError, match="cannot be pickled"):
        pickle.dumps(iter(potluck.DataLoader(Noisy(), num_workers=workers)))


def test_a_subclass_that_keeps_one_iterator_for_all_epochs():
    class Repeated:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    def build(cls):
        class Endless(cls):
            def __init__(self, *arguments, **options):
                super().__init__(*arguments, **options)
                object.__setattr__(self, "batch_sampler", Repeated(self.batch_sampler))
                self.iterator = self._get_iterator()

            def __iter__(self):
                return (next(self.iterator) for _ in range(len(self.batch_sampler.sampler)))

        return Endless(Noisy(), 3, True, num_workers=2)

    assert_same(build, epochs=3)


def test_its_attributes_are_torchs():
    dataset = Noisy()
    ours, theirs = (
        cls(dataset, 4, num_workers=1) for cls in (potluck.DataLoader[int], torch.utils.data.DataLoader)
    )
    assert isinstance(ours, torch.utils.data.DataLoader)
    assert vars(theirs).keys() <= vars(ours).keys()
    assert len(ours) == len(theirs)
    with pytest.raises(ValueError, match="batch_size attribute should not be set"):
        ours.batch_size = 2
