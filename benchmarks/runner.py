"""A job of a race, with a choice of recipes and a pretended training step."""

import math
import time

from torchvision import datasets, transforms

from potluck.cli.demo import job
from potluck.cli.demo.race import Heat, now


def recipe(name: str) -> transforms.Compose:
    crop, flip, *to_tensor = job.imagenet_recipe().transforms
    steps = {
        "imagenet": [crop, flip],
        "jitter": [crop, flip, transforms.ColorJitter(0.4, 0.4, 0.4)],
        "resize": [transforms.Resize(256), transforms.RandomCrop(224), flip],
        "validation": [transforms.Resize(256), transforms.CenterCrop(224)],
    }
    return transforms.Compose(steps[name] + to_tensor)


def dataset(heat: Heat) -> datasets.ImageFolder:
    return datasets.ImageFolder(heat.folder, recipe(heat.extras.get("recipe", "imagenet")))


def step(heat: Heat, start: float, samples: int) -> bool:
    """`delay_s` holds a job back, `rate` limits its samples a second, and `until_s` ends it."""
    due = start + heat.extras.get("delay_s", 0) + samples / heat.extras.get("rate", math.inf)
    if due > now():
        time.sleep(max(0, due - now()))
    return now() < start + heat.extras.get("until_s", math.inf)


if __name__ == "__main__":
    job.serve(dataset, step)
