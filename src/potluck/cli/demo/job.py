"""One job of a `JobGroup`. It reads specs from standard input and writes updates to standard output."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch
import xxhash
from torchvision import datasets, transforms

from potluck.cli.demo.job_group import JobSpec, TimedEpoch, Update
from potluck.loader import DataLoader

# The training step. It is called before the first batch and after each, with the run's start time and the
# samples so far, and returns False to end the run.
Step = Callable[[JobSpec, float, int], bool]


def imagenet_recipe() -> Any:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )


def image_folder(spec: JobSpec) -> Any:
    return datasets.ImageFolder(spec.folder, imagenet_recipe())


def serve(make_dataset: Callable[[JobSpec], Any] = image_folder, step: Step = lambda *_: True) -> None:
    warnings.simplefilter("ignore")
    environment = dict(os.environ)
    _send(Update(waiting=True))
    for line in sys.stdin.buffer:
        spec = msgspec.json.decode(line, type=JobSpec)
        os.environ.clear()
        os.environ.update(environment | spec.environment)
        dataset = make_dataset(spec)
        _send(Update(waiting=True))
        sys.stdin.buffer.readline()
        _run(spec, dataset, step)
        _send(Update(waiting=True))


def _send(update: Update) -> None:
    os.write(sys.stdout.fileno(), msgspec.json.encode(update) + b"\n")


def _run(spec: JobSpec, dataset: Any, step: Step) -> None:
    start = began = time.monotonic()
    total, goes_on = 0, step(spec, start, 0)
    torch.manual_seed(spec.seed)
    loader_class = DataLoader if spec.potluck else torch.utils.data.DataLoader
    loader = loader_class(dataset, spec.batch_size, shuffle=True, num_workers=spec.workers)
    decoded = reused = 0
    for _ in range(spec.epochs):
        digest, samples = xxhash.xxh3_128(), 0
        for batch in _batches(loader):
            samples += len(batch[0])
            if spec.digest:
                for tensor in batch:
                    digest.update(repr((tensor.dtype, tensor.shape, tensor.stride())).encode())
                    digest.update(tensor.numpy())
            _send(Update(samples=len(batch[0])))
            if not (goes_on := step(spec, start, total := total + len(batch[0]))):
                break
        timing = TimedEpoch(began, time.monotonic(), samples, samples, 0, digest.hexdigest())
        if isinstance(loader, DataLoader):
            stats = loader.stats()
            timing.decoded, timing.reused = stats.decoded - decoded, stats.reused - reused
            decoded, reused = stats.decoded, stats.reused
        _send(Update(timing=timing))
        began = time.monotonic()
        if not goes_on:
            break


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
