"""Small images in memory: a chain is read once for a batch, and whatever changes it meanwhile is seen."""

import itertools
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

import potluck
from potluck.pipeline.chains.fused import FusedChain
from potluck.pipeline.chains.readings import Readings
from potluck.transforms.shortcuts.table import V1, V2
from tests.support.parity import assert_same, seed_everything
from tests.support.random_steps import MODULES, TENSOR_MAKERS, pad, pick, random_chain

COUNT = 24
NOISE = np.random.default_rng(0).integers(256, size=(COUNT, 3, 12, 14), dtype=np.uint8)
LABELS = list(range(COUNT))
COLOUR = {"data": NOISE.transpose(0, 2, 3, 1), "targets": LABELS}
GREY = {"data": torch.tensor(NOISE[:, 0]), "targets": torch.tensor(LABELS)}
PLANAR = {"data": NOISE, "labels": np.array(LABELS)}
CLASSES = {
    **dict.fromkeys(["CIFAR10", "CIFAR100"], COLOUR),
    **dict.fromkeys(["MNIST", "FashionMNIST", "KMNIST", "EMNIST"], GREY),
    **dict.fromkeys(["SVHN", "STL10"], PLANAR),
    "QMNIST": GREY | {"targets": GREY["targets"].view(-1, 1), "compat": False},
    "USPS": {"data": NOISE[:, 0], "targets": LABELS},
}


def recipe(t=v1):
    to_float = [v1.ToTensor()] if t is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return t.Compose([t.RandomCrop(12, 2), t.RandomHorizontalFlip(), *to_float, t.Normalize([0.4], [0.2])])


def torchvisions(name, chain):
    dataset = object.__new__(getattr(datasets, name))
    vars(dataset).update(CLASSES[name], transform=chain, target_transform=None)
    return dataset


class Own(torch.utils.data.Dataset):
    def __init__(self, chain, before=lambda self, index: None):
        self.chain, self.before = chain, before

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        self.before(self, index)
        return self.chain(Image.fromarray(COLOUR["data"][index])), index


@pytest.fixture
def short(monkeypatch):
    """For each run in this process that starts with its steps already read, whether its dataset is sealed."""
    runs, begin_run = [], Readings.begin_run

    def noting(readings):
        begin_run(readings)
        runs.extend([readings.is_sealed] * bool(readings.by_step))

    monkeypatch.setattr(Readings, "begin_run", noting)
    return runs


def same(make_dataset, workers=0, collate_fn=None, **how):
    def build(cls):
        return cls(make_dataset(), COUNT, num_workers=workers, collate_fn=collate_fn)

    return assert_same(build, epochs=1, **how).stats()


@pytest.mark.parametrize("name", CLASSES)
def test_torchvisions_classes_are_sealed(short, name):
    assert same(lambda: Subset(torchvisions(name, recipe()), LABELS[::-1])).fused == COUNT
    assert short == [True] * COUNT


@pytest.mark.parametrize("t", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", ["CIFAR10", "MNIST", None])
def test_in_workers(t, name):
    stats = same(lambda: torchvisions(name, recipe(t)) if name else Own(recipe(t)), workers=1)
    assert (stats.fused, stats.left_alone) == (COUNT, {})


@pytest.mark.parametrize("wrap", [lambda step: step, lambda step: v1.RandomApply([step], 1)])
def test_a_sealed_chain_that_draws_from_python_is_seeded_for_each_sample(wrap):
    def samples(batch_size):
        seed_everything(0)
        loader = potluck.DataLoader(dataset, batch_size, share="order")
        return torch.cat([images for images, _ in loader])

    choice = v1.RandomChoice([v1.RandomVerticalFlip(1), v1.RandomHorizontalFlip(1)])
    dataset = torchvisions("CIFAR10", v1.Compose([wrap(choice), v1.ToTensor()]))
    assert samples(5).equal(samples(COUNT))


class Rows:
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return COLOUR["data"][random.randrange(COUNT)]


@pytest.mark.parametrize("change", [{"data": Rows()}, {"target_transform": float}], ids=["data", "target"])
def test_the_users_code_in_torchvisions_class_unseals_it(short, change):
    vars(dataset := torchvisions("CIFAR10", recipe())).update(change)
    same(lambda: dataset)
    assert short == [False] * (COUNT - 2)


def mirror(*arguments):
    return arguments[-1].flip(-1)


CHANGES = {
    "an attribute": lambda own, steps: setattr(steps[1], "p", 1),
    "to an equal value": lambda own, steps: setattr(steps[0], "size", (12.0, 12.0)),
    "a list in place": lambda own, steps: steps[-1].mean.__setitem__(0, 0.9),
    "a tensor in place": lambda own, steps: steps[-1].std.mul_(2),
    "a step": lambda own, steps: steps.__setitem__(1, v1.RandomVerticalFlip()),
    "a step more": lambda own, steps: steps.append(v1.Normalize([0.1], [3])),
    "a step fewer": lambda own, steps: steps.pop(1),
    "an inner chain": lambda own, steps: steps[2].transforms.insert(0, v1.RandomVerticalFlip()),
    "the list": lambda own, steps: setattr(own.chain, "transforms", steps[:-1]),
    "a hook": lambda own, steps: steps[-1].register_forward_hook(mirror),
    "a method": lambda own, steps: setattr(steps[-1], "forward", mirror),
    "the class": lambda own, steps: setattr(steps[1], "__class__", v1.RandomVerticalFlip),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_chain_that_changes_in_the_middle_of_a_batch(short, change):
    def make():
        steps = recipe().transforms
        steps[2], steps[3].std = v1.Compose([steps[2]]), torch.tensor([0.2])
        return Own(v1.Compose(steps), lambda own, index: index == 12 and CHANGES[change](own, steps))

    same(make, errors=change == "to an equal value")
    assert len(short) >= 4


def test_settings_that_change_in_the_middle_of_a_batch(short):
    def make():
        def chain(image):
            with tv_tensors.set_return_type("TVTensor" if next(turns) % 12 == 11 else "Tensor"):
                return inner(image)

        inner, turns = recipe(v2), iter(range(COUNT))
        return Own(chain)

    same(make, collate_fn=list)
    assert short


def test_an_unknown_last_step_that_adds_another(short):
    def make():
        def meddle(tensor):
            chain.transforms[5:] = [v1.Normalize([random.random()], [1])] * (random.random() < 0.2)
            return tensor

        (chain := recipe()).transforms.append(meddle)
        return Own(chain)

    same(make)
    same(lambda: Own(v1.Compose([*recipe().transforms, mirror])))
    assert len(short) >= COUNT - 8


def test_a_new_chain_for_each_sample(short):
    assert same(lambda: Own(None, lambda own, _: setattr(own, "chain", recipe()))).fused == COUNT
    assert short == []


@pytest.mark.filterwarnings("ignore:The transform `ToTensor", "ignore:Scale and ratio")
def test_random_chains(short):
    for seed in range(60):
        chain = random_chain([V1, V2], random.Random(seed))
        dataset = torchvisions("MNIST", chain) if seed % 3 == 0 else Own(chain)
        same(lambda dataset=dataset: dataset, collate_fn=list if seed % 3 else None, errors=None, seed=seed)
    assert len(short) > 200


def random_shifts(r):
    """The usual recipes for small images, with all their options."""
    module = r.choice([V1, V2])
    t, sides = MODULES[module], r.choice([r.randint(0, 4), [2, 1], [1, 2, 3, 4]])
    fill = {name: value for name, value in pad(r).items() if name != "padding"}
    size = (r.randint(9, 14), r.randint(9, 15))
    steps = [
        *[t.Pad(sides, **fill)] * (r.random() < 0.3),
        *[t.RandomCrop(size, r.choice([None, sides, sides]), r.random() < 0.3, **fill)]
        * r.choice([0, 1, 1, 1, 2]),
    ]
    for flip in r.choices([t.RandomHorizontalFlip(), t.RandomVerticalFlip(0.7)], k=r.randint(0, 3)):
        steps.insert(r.randint(0, len(steps)), flip)
    return t.Compose([*steps, pick(TENSOR_MAKERS, module, r)])


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
def test_random_borders_crops_and_flips(monkeypatch):
    run, in_one_call, cases = FusedChain.run, [], 90
    monkeypatch.setattr(FusedChain, "run", lambda *a: (in_one_call.append(run(*a)), in_one_call[-1])[1])
    for seed in range(cases):
        chain = random_shifts(random.Random(seed))
        dataset = torchvisions(["MNIST", "CIFAR10"][seed % 2], chain) if seed % 3 else Own(chain)
        same(lambda dataset=dataset: dataset, errors=None, seed=seed)
    refused = sum(tensor is None for tensor in in_one_call)
    assert 0 < refused < len(in_one_call) / 2 > cases


def test_images_of_other_sizes_and_modes_among_them():
    def chain(image):
        turn = next(turns) % 6
        return inner(image.convert("L") if turn == 4 else image.resize((20, 9)) if turn == 5 else image)

    inner, turns = recipe(), itertools.count()
    assert same(lambda: Own(chain), collate_fn=list).fused == COUNT
