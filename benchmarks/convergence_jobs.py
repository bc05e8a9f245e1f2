"""Three networks that train side by side, each in a process that is kept between runs."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier, Event

import torch
from torch import nn
from torchvision import datasets

import potluck
from benchmarks.common import Files
from benchmarks.convergence_data import SIDE, training_recipe
from potluck.cli.demo.job_group import private_server
from potluck.loader.stats import Stats

POOL = 0.1  # Of the decoded training images.
BATCH_SIZE = 32
LEARNING_RATE = 0.1  # At the peak of one cycle.
JOIN_AT = 0.5  # When the last job starts, in epochs of the first.


def _convolution(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]


def _dense(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Flatten(), nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()]


def _two_convolutions() -> nn.Module:
    return nn.Sequential(
        *_convolution(3, 8), *_convolution(8, 16), *_dense(16 * 7 * 7, 64), nn.Linear(64, 10)
    )


def _patches() -> nn.Module:
    embedding = [nn.Conv2d(3, 16, 4, stride=4), nn.GroupNorm(1, 16), nn.GELU()]
    return nn.Sequential(*embedding, *_dense(16 * 7 * 7, 64), nn.Linear(64, 10))


def _perceptron() -> nn.Module:
    return nn.Sequential(*_dense(3 * SIDE * SIDE, 64), *_dense(64, 64), nn.Linear(64, 10))


NETWORKS = {"CNN": _two_convolutions, "Patch network": _patches, "MLP": _perceptron}
FIRST, *_, LATE = NETWORKS


@dataclass
class Training:
    """One network's, from start to end."""

    loader: str  # "torch", or a value of `share`.
    network: str
    repeat: int
    losses: list[float]  # By batch.
    accuracies: list[float]  # On the test images, by epoch, in per cent.
    stats: Stats | None


@dataclass
class _Common:
    """What the processes inherit."""

    files: Files
    test: tuple[torch.Tensor, torch.Tensor]
    epochs: int
    start: Barrier  # Also keeps one process from taking two jobs of a run.
    join: Event


_common: _Common


@contextlib.contextmanager
def trainers(
    files: Files, test: tuple[torch.Tensor, torch.Tensor], epochs: int
) -> Iterator[Callable[[str, int], list[Training]]]:
    """Gives a function that makes one run, with a new server, from the loader's name and the repeat."""
    context = multiprocessing.get_context("fork")
    common = _Common(files, test, epochs, context.Barrier(len(NETWORKS)), context.Event())
    with ProcessPoolExecutor(len(NETWORKS), context, _inherit, (common,)) as processes:

        def run(loader: str, repeat: int) -> list[Training]:
            common.join.clear()
            with private_server(int(files.decoded_bytes * POOL)) as environment:
                return list(processes.map(functools.partial(_job, environment, loader, repeat), NETWORKS))

        yield run


def _inherit(common: _Common) -> None:
    global _common
    _common = common


def _job(environment: dict[str, str], loader: str, repeat: int, network: str) -> Training:
    os.environ.update(environment)
    _common.start.wait()
    if network == LATE:
        _common.join.wait()
    try:
        return _train(loader, network, repeat)
    finally:
        if network == FIRST:  # Or its failure would leave the late joiner waiting.
            _common.join.set()


def _train(name: str, network: str, repeat: int) -> Training:
    torch.manual_seed(repeat * len(NETWORKS) + list(NETWORKS).index(network))
    model, loader = NETWORKS[network](), _loader(name)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, _common.epochs * len(loader))
    losses, accuracies = [], []
    for _ in range(_common.epochs):
        model.train()
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
            if network == FIRST and len(losses) >= JOIN_AT * len(loader):
                _common.join.set()
        accuracies.append(_accuracy(model))
    return Training(name, network, repeat, losses, accuracies, None if name == "torch" else loader.stats())


def _loader(name: str) -> torch.utils.data.DataLoader:
    dataset = datasets.ImageFolder(_common.files.folder, training_recipe())
    make = (
        torch.utils.data.DataLoader if name == "torch" else functools.partial(potluck.DataLoader, share=name)
    )
    return make(dataset, BATCH_SIZE, shuffle=True, num_workers=1, drop_last=True)


@torch.no_grad()
def _accuracy(model: nn.Module) -> float:
    images, labels = _common.test
    model.eval()
    guesses = torch.cat([model(batch).argmax(1) for batch in images.split(250)])
    return 100 * int((guesses == labels).sum()) / len(labels)
