"""One job of a race. Reads heats from standard input and writes updates to standard output."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch
import xxhash
from torchvision import datasets, transforms

from potluck.cli.demo.race import Heat, TimedEpoch, Update, now
from potluck.loader import DataLoader

# Stands for training. Called before the first batch and after each, with the heat's start and the samples so
# far. False ends the heat.
Step = Callable[[Heat, float, int], bool]


def imagenet_recipe() -> Any:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )


def image_folder(heat: Heat) -> Any:
    return datasets.ImageFolder(heat.folder, imagenet_recipe())


def serve(make_dataset: Callable[[Heat], Any] = image_folder, step: Step = lambda *_: True) -> None:
    warnings.simplefilter("ignore")
    environment = dict(os.environ)
    _say(Update(waiting=True))
    for line in sys.stdin.buffer:
        heat = msgspec.json.decode(line, type=Heat)
        os.environ.clear()
        os.environ.update(environment | heat.environment)
        dataset = make_dataset(heat)
        _say(Update(waiting=True))
        sys.stdin.buffer.readline()
        _run(heat, dataset, step)
        _say(Update(waiting=True))


def _say(update: Update) -> None:
    os.write(sys.stdout.fileno(), msgspec.json.encode(update) + b"\n")


def _run(heat: Heat, dataset: Any, step: Step) -> None:
    start = began = now()
    total, going = 0, step(heat, start, 0)
    torch.manual_seed(heat.seed)
    loader_class = DataLoader if heat.potluck else torch.utils.data.DataLoader
    loader = loader_class(dataset, heat.batch_size, shuffle=True, num_workers=heat.workers)
    decoded = reused = 0
    for _ in range(heat.epochs):
        digest, samples = xxhash.xxh3_128(), 0
        for batch in _batches(loader):
            samples += len(batch[0])
            if heat.digest:
                for tensor in batch:
                    digest.update(repr((tensor.dtype, tensor.shape, tensor.stride())).encode())
                    digest.update(tensor.numpy())
            _say(Update(samples=len(batch[0])))
            if not (going := step(heat, start, total := total + len(batch[0]))):
                break
        lap = TimedEpoch(began, now(), samples, samples, 0, digest.hexdigest())
        if isinstance(loader, DataLoader):
            stats = loader.stats()
            lap.decoded, lap.reused = stats.decoded - decoded, stats.reused - reused
            decoded, reused = stats.decoded, stats.reused
        _say(Update(lap=lap))
        began = now()
        if not going:
            break


def _batches(loader: Any) -> Iterator[Any]:
    """Both loaders lose the same batch to a damaged file, and go on."""
    batches = iter(loader)
    for _ in range(len(loader)):
        try:
            yield next(batches)
        except (OSError, SyntaxError, ValueError):
            continue
    yield from batches


if __name__ == "__main__":
    serve()
