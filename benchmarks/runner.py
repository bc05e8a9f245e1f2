"""A job of a `JobGroup`, with a choice of recipes and a pretended training step."""

import math
import time

from torchvision import datasets, transforms

from potluck.cli.demo import job
from potluck.cli.demo.job_group import JobSpec


def recipe(name: str) -> transforms.Compose:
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


if __name__ == "__main__":
    job.serve(dataset, step)
