"""The CPU time of each step for one image: in the library's code, by recording and by its shortcut.

python -m benchmarks.steps PHOTOS
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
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
from potluck.transforms import kernels

SIDE = 224
BATCH = 32


class Case(NamedTuple):
    steps: Callable[[Any], list[Any]]  # Given the module.
    whole_photos: bool = False


CASES = {
    "ToTensor": Case(lambda t: []),
    "RandomResizedCrop": Case(lambda t: [t.RandomResizedCrop(SIDE)], whole_photos=True),
    "Resize": Case(lambda t: [t.Resize(SIDE)], whole_photos=True),
    "CenterCrop": Case(lambda t: [t.CenterCrop(SIDE - 24)]),
    "RandomCrop": Case(lambda t: [t.RandomCrop(SIDE, padding=4)]),
    "RandomHorizontalFlip": Case(lambda t: [t.RandomHorizontalFlip()]),
    "ColorJitter": Case(lambda t: [t.ColorJitter(0.4, 0.4, 0.4, 0.1)]),
    "RandomGrayscale": Case(lambda t: [t.RandomGrayscale(1)]),
    "RandomSolarize": Case(lambda t: [t.RandomSolarize(128, 1)]),
    "RandomAutocontrast": Case(lambda t: [t.RandomAutocontrast(1)]),
    "RandomEqualize": Case(lambda t: [t.RandomEqualize(1)]),
    "RandomAdjustSharpness": Case(lambda t: [t.RandomAdjustSharpness(2, 1)]),
    "RandAugment": Case(lambda t: [t.RandAugment()]),
    "TrivialAugmentWide": Case(lambda t: [t.TrivialAugmentWide()]),
    "RandomErasing": Case(lambda t: [t.RandomErasing(1)]),
    "Pad": Case(lambda t: [t.Pad(4)]),
    "GaussianBlur": Case(lambda t: [t.GaussianBlur(23)]),
}


def chain_of(case: Case, has_shortcuts: bool) -> Any:
    """With `ToTensor`, as in a recipe. A step's bound method has no shortcut, so its calls are recorded."""
    steps = case.steps(transforms)
    erases = any(isinstance(step, transforms.RandomErasing) for step in steps)
    steps = steps if has_shortcuts else [step.__call__ for step in steps]
    return transforms.Compose([transforms.ToTensor(), *steps] if erases else [*steps, transforms.ToTensor()])


def timed(chain: Any, arrays: list[Any], seed: int) -> tuple[float, list[int]]:
    """Seconds in all, and a hash of each result. In a fetch, an image made from an array is lazy."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    seconds, hashes = 0.0, []
    for image in map(Image.fromarray, arrays):
        began = time.thread_time()
        result = chain(image)
        seconds += time.thread_time() - began
        hashes.append(hash(result.numpy().tobytes()))
    return seconds, hashes


def compare(case: Case, arrays: list[Any], repeat: int) -> list[float]:
    """The microseconds an image of the library, recording and the shortcut. They take turns, a batch each."""
    totals, counters, profiler = [0.0] * 3, Counters(), ChainProfiler()
    chains = [chain_of(case, has_shortcuts) for has_shortcuts in (False, True)]
    for start in range(0, len(arrays), BATCH):
        batch, seed = arrays[start : start + BATCH], repeat * len(arrays) + start
        seconds, expected = timed(chains[1], batch, seed)
        totals[0] += seconds
        for way, chain in enumerate(chains, 1):
            with Fetch(None, counters, profiler, DecodeHistory()):
                seconds, found = timed(chain, batch, seed)
            assert found == expected, f"{chain} gives other pixels through Potluck"
            totals[way] += seconds
    assert counters.fused >= 2 * len(arrays), f"no kernel ran: {dict(counters.left_alone)}"
    return [total / len(arrays) * 1e6 for total in totals]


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
    print("| Step | Library, µs | Recorded, µs | Shortcut, µs |\n|---|---|---|---|")
    for name in options.cases:
        case = CASES[name]
        arrays = [np.asarray(image) for image in (photos if case.whole_photos else crops)]
        compare(case, arrays[:BATCH], 0)  # The checks before first use.
        times = [compare(case, arrays, repeat) for repeat in range(options.repeats)]
        medians = [f"{statistics.median(column):,.0f}" for column in zip(*times, strict=True)]
        print(f"| `{name}` | {' | '.join(medians)} |", flush=True)


if __name__ == "__main__":
    main()
