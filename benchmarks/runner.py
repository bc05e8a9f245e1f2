"""A job of a `JobGroup`, with a choice of recipes and a pretended training step."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchvision import datasets, transforms

import potluck
from benchmarks.jobs import JobSpec, serve
from benchmarks.recipes.multi_crop import MultiCrop
from potluck.cli.demo import job
from potluck.cli.demo.job_group import TimedEpoch


def recipe(name: str) -> Callable[[Any], Any]:
    if name == "multi-crop":
        return MultiCrop()
    crop, flip, *to_tensor = job.imagenet_recipe().transforms
    steps = {
        "imagenet": [crop, flip],
        "jitter": [crop, flip, transforms.ColorJitter(0.4, 0.4, 0.4)],
        "resize": [transforms.Resize(256), transforms.RandomCrop(224), flip],
        "validation": [transforms.Resize(256), transforms.CenterCrop(224)],
    }
    return transforms.Compose(steps[name] + to_tensor)


def dataset(spec: JobSpec) -> datasets.ImageFolder:
    return datasets.ImageFolder(spec.folder, recipe(spec.extras.get("recipe", "imagenet")))


def step(spec: JobSpec, start: float, samples: int) -> bool:
    """`delay_s` holds a job back, `rate` limits its samples a second, and `until_s` ends it."""
    due = start + spec.extras.get("delay_s", 0) + samples / spec.extras.get("rate", math.inf)
    if due > time.monotonic():
        time.sleep(max(0, due - time.monotonic()))
    return time.monotonic() < start + spec.extras.get("until_s", math.inf)


def timings(spec: JobSpec, images: datasets.ImageFolder) -> Iterator[TimedEpoch]:
    start = began = time.monotonic()
    total, goes_on = 0, step(spec, start, 0)
    torch.manual_seed(spec.seed)
    loader_class = potluck.DataLoader if spec.potluck else torch.utils.data.DataLoader
    loader = loader_class(images, spec.batch_size, shuffle=True, num_workers=spec.workers)
    decoded = reused = 0
    for _ in range(spec.epochs):
        before = total
        for batch in loader:
            total += len(batch[1])
            if not (goes_on := step(spec, start, total)):
                break
        timing = TimedEpoch(began, time.monotonic(), total - before, total - before, 0, "")
        if spec.potluck:
            stats = loader.stats()
            timing.decoded, timing.reused = stats.decoded - decoded, stats.reused - reused
            decoded, reused = stats.decoded, stats.reused
        yield timing
        if not goes_on:
            return
        began = time.monotonic()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    serve(dataset, timings)
