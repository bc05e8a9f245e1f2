"""The CPU time of each heavy step for one image, through the library's code and through the kernels.

python -m benchmarks.steps PHOTOS
"""

import argparse
import importlib
import importlib.util
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torchvision import transforms

from benchmarks.common import describe_machine
from potluck.cli.demo.photos import find_images
from potluck.context.counters import Counters
from potluck.context.decode_history import DecodeHistory
from potluck.context.fetch import Fetch
from potluck.context.profiler import ChainProfiler
from potluck.patches import registry
from potluck.pipeline.state import PipelineState
from potluck.transforms import kernels

SIDE = 224
BATCH = 32


class Case(NamedTuple):
    steps: Callable[[Any], list[Any]]  # Given the module.
    module: str = "torchvision.transforms"
    whole_photos: bool = False


CASES = {
    "ToTensor": Case(lambda t: []),
    "ColorJitter": Case(lambda t: [t.ColorJitter(0.4, 0.4, 0.4, 0.1)]),
    "RandomGrayscale": Case(lambda t: [t.RandomGrayscale(1)]),
    "RandomSolarize": Case(lambda t: [t.RandomSolarize(128, 1)]),
    "RandAugment": Case(lambda t: [t.RandAugment()]),
    "TrivialAugmentWide": Case(lambda t: [t.TrivialAugmentWide()]),
    "RandomErasing": Case(lambda t: [t.RandomErasing(1)]),
    "Pad": Case(lambda t: [t.Pad(4)]),
    "GaussianBlur": Case(lambda t: [t.GaussianBlur(23)]),
    "RandomResizedCropAndInterpolation": Case(
        lambda t: [t.RandomResizedCropAndInterpolation(SIDE, interpolation="random")],
        "timm.data.transforms",
        whole_photos=True,
    ),
}


def chain_of(case: Case) -> Any:
    """With `ToTensor`, as in a recipe: a kernel's pixels then never go back into a Pillow image."""
    steps = case.steps(importlib.import_module(case.module))
    erases = any(isinstance(step, transforms.RandomErasing) for step in steps)
    return transforms.Compose([transforms.ToTensor(), *steps] if erases else [*steps, transforms.ToTensor()])


def timed(chain: Any, images: list[Image.Image], seed: int) -> tuple[float, list[int]]:
    """Seconds in all, and a hash of each result."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    seconds, hashes = 0.0, []
    for image in images:
        began = time.thread_time()
        result = chain(image)
        seconds += time.thread_time() - began
        hashes.append(hash(result.numpy().tobytes()))
    return seconds, hashes


def compare(chain: Any, images: list[Image.Image], repeat: int) -> tuple[float, float]:
    """The library's microseconds an image, and Potluck's. They take turns, a batch each."""
    totals, counters, profiler = [0.0, 0.0], Counters(), ChainProfiler()
    for start in range(0, len(images), BATCH):
        batch, seed = images[start : start + BATCH], repeat * len(images) + start
        theirs, expected = timed(chain, batch, seed)
        fetch = Fetch(None, counters, profiler, DecodeHistory())
        fetch.layers[PipelineState] = PipelineState(len(batch))
        with fetch:
            ours, found = timed(chain, batch, seed)
        assert found == expected, f"{chain} gives other pixels through Potluck"
        totals = [totals[0] + theirs, totals[1] + ours]
    assert (counters.fused, counters.left_alone) == (len(images), {}), (
        f"no kernel ran: {dict(counters.left_alone)}"
    )
    return totals[0] / len(images) * 1e6, totals[1] / len(images) * 1e6


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("photos", type=Path, help="a folder of real photos, which is only read")
    arguments.add_argument("--files", type=int, default=128, help="how many of them to use")
    arguments.add_argument("--repeats", type=int, default=5)
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = arguments.parse_args()
    if reason := kernels.unavailable():
        raise SystemExit(reason)
    print(f"{describe_machine()}; {kernels.paths()[0]}")
    torch.set_num_threads(1)
    registry.install()
    photos = [Image.open(path).convert("RGB") for path in find_images(options.photos)[: options.files]]
    crops = [transforms.CenterCrop(SIDE)(transforms.Resize(SIDE)(photo)) for photo in photos]
    for name in options.cases:
        if not importlib.util.find_spec((case := CASES[name]).module.partition(".")[0]):
            print(f"{name}: {case.module} is not installed")
            continue
        chain, images = chain_of(case), photos if case.whole_photos else crops
        compare(chain, images[:BATCH], 0)  # The checks before first use.
        times = [compare(chain, images, repeat) for repeat in range(options.repeats)]
        theirs, ours = (statistics.median(column) for column in zip(*times, strict=True))
        ratios = sorted(library / kernel for library, kernel in times)
        spread = f"{statistics.median(ratios):.1f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        print(f"{name}: library {theirs:,.0f} µs, Potluck {ours:,.0f} µs, {spread}", flush=True)


if __name__ == "__main__":
    main()
