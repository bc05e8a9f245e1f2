"""One job of a `JobGroup`. It reads specs from standard input and writes updates to standard output."""

import os
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
import xxhash
from torchvision import datasets, transforms

from potluck.cli.demo.job_group import JobSpec, TimedEpoch, Update
from potluck.loader import DataLoader

_BATCH_SIZE = 50


def imagenet_recipe() -> Any:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )


def serve() -> None:
    warnings.simplefilter("ignore")
    _send(Update(waiting=True))
    for line in sys.stdin.buffer:
        spec = msgspec.json.decode(line, type=JobSpec)
        os.environ.update(spec.environment)
        dataset = datasets.ImageFolder(spec.folder, imagenet_recipe())
        _send(Update(waiting=True))
        sys.stdin.buffer.readline()
        _run(spec, dataset)
        _send(Update(waiting=True))


def _send(update: Update) -> None:
    os.write(sys.stdout.fileno(), msgspec.json.encode(update) + b"\n")


def _run(spec: JobSpec, dataset: Any) -> None:
    began = time.monotonic()
    torch.manual_seed(spec.seed)
    loader_class = DataLoader if spec.potluck else torch.utils.data.DataLoader
    loader = loader_class(dataset, _BATCH_SIZE, shuffle=True, num_workers=spec.workers)
    decoded = reused = 0
    for _ in range(spec.epochs):
        digest, samples = xxhash.xxh3_128(), 0
        for batch in _batches(loader):
            samples += len(batch[0])
            for tensor in batch:
                digest.update(repr((tensor.dtype, tensor.shape, tensor.stride())).encode())
                digest.update(tensor.numpy())
            _send(Update(samples=len(batch[0])))
        timing = TimedEpoch(began, time.monotonic(), samples, samples, 0, digest.hexdigest())
        if isinstance(loader, DataLoader):
            stats = loader.stats()
            timing.decoded, timing.reused = stats.decoded - decoded, stats.reused - reused
            decoded, reused = stats.decoded, stats.reused
        _send(Update(timing=timing))
        began = time.monotonic()


def _batches(loader: torch.utils.data.DataLoader[Any]) -> Iterator[Any]:
    """Yield an epoch's batches, leaving out those with a damaged file, which fail in both loaders alike."""
    batches = iter(loader)
    for _ in range(len(loader)):
        try:
            yield next(batches)
        except (OSError, SyntaxError, ValueError):
            continue
    yield from batches


if __name__ == "__main__":
    serve()
