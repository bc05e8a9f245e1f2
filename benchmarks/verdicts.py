"""Four planted bottlenecks: does the verdict name each, and does its advice give what it promises?

python -m benchmarks.verdicts PHOTOS
"""

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from PIL import Image, ImageFilter
from torchvision import datasets, transforms
from torchvision.datasets.folder import pil_loader

import potluck
from benchmarks import tuning_jobs
from benchmarks.common import describe_machine
from potluck.cli.demo.job import imagenet_recipe
from potluck.cli.demo.photos import find_images
from potluck.machine.timeouts import timeouts
from potluck.protocol.profile import Profile
from potluck.report.remedies import Remedy
from potluck.report.verdict import judge

BATCH_SIZE = 16
LARGE = (2400, 1800)


@dataclass(frozen=True)
class Job:
    files: str = "photos"
    samples: int = 1280  # For each epoch.
    workers: int = 2
    memory: int = 1_000_000_000
    latency_s: float = 0.0  # Of each read. It stands in for a network file system.
    passes: int = 0  # Of the user's own step.
    step_s: float = 0.004  # It sleeps, as if it waited for a GPU.


# Each with the limit that is planted in it.
CASES = {
    "storage": (Job(latency_s=0.005), "storage"),
    "large": (Job(files="large", samples=192, memory=100_000_000), "decoding"),
    "step": (Job(passes=2, workers=1, samples=640), "the step Soften"),
    "training": (Job(step_s=0.05, samples=640), "the training step"),
}


class Soften:
    def __init__(self, passes: int) -> None:
        self.passes = passes

    def __call__(self, image: Image.Image) -> Image.Image:
        for _ in range(self.passes):
            image = image.filter(ImageFilter.GaussianBlur(2))
        return image


def read_slowly(latency_s: float, path: str) -> Image.Image:
    time.sleep(latency_s)
    return pil_loader(path)


def followed(job: Job, remedy: Remedy) -> Job | None:
    """None for what can't be done here, such as adding CPUs."""
    changes: dict[str, dict[str, Any]] = {
        "workers": {"workers": remedy.setting},
        "local": {"latency_s": 0.0},
        "pool": {"memory": remedy.setting},
        "smaller": {"files": "halved"},
        "no step": {"passes": 0},
        "faster step": {"passes": job.passes // 2},
        "faster training": {"step_s": job.step_s / 2},
    }
    return replace(job, **changes[remedy.kind]) if remedy.kind in changes else None


def train(job: Job, root: Path) -> tuple[float, Profile]:
    """The second epoch's rate, by a clock that owes nothing to the loader's."""
    os.environ["POTLUCK_MEMORY"] = f"{job.memory}B"
    crop, flip, *rest = imagenet_recipe().transforms
    chain = transforms.Compose([crop, flip, *[Soften(job.passes)] * bool(job.passes), *rest])
    read = functools.partial(read_slowly, job.latency_s) if job.latency_s else pil_loader
    dataset = datasets.ImageFolder(root / job.files, chain, loader=read)
    dataset.samples = dataset.samples[: job.samples]
    loader = potluck.DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=job.workers)
    for _ in range(2):
        began = time.perf_counter()
        for _ in loader:
            time.sleep(job.step_s)
    return len(dataset) / (time.perf_counter() - began), loader._runtime.metrics.profile()


def write_files(photos: Path, root: Path, cases: list[str]) -> None:
    """Each has different bytes appended, and so a key of its own."""
    originals = find_images(photos)
    kinds = {"photos": (Job.samples, None)}
    if "large" in cases:
        count = CASES["large"][0].samples
        kinds |= {"large": (count, LARGE), "halved": (count, (LARGE[0] // 2, LARGE[1] // 2))}
    for name, (count, size) in kinds.items():
        (folder := root / name / "all").mkdir(parents=True)
        contents = list(_contents(originals[: 8 if size else count], size, root / "draft.jpg"))
        for number in range(count):
            (folder / f"{number:05}.jpg").write_bytes(contents[number % len(contents)] + b"%d" % number)
    os.sync()
    time.sleep(timeouts.file_settle_s)


def _contents(originals: list[Path], size: tuple[int, int] | None, draft: Path) -> Iterator[bytes]:
    for path in originals:
        if size:
            pil_loader(str(path)).resize(size, Image.Resampling.LANCZOS).save(draft, quality=92)
        yield (draft if size else path).read_bytes()


def run_case(name: str, root: Path, repeats: int, record: Path | None) -> None:
    (job, planted), named = CASES[name], []
    gains: dict[str, list[tuple[float, float]]] = {}
    actions = {}
    for _ in range(repeats):
        [(rate, profile)] = tuning_jobs.run([functools.partial(train, job, root)])
        named.append((verdict := judge(profile)).name)
        for remedy in verdict.remedies:
            if changed := followed(job, remedy):
                [(after, _)] = tuning_jobs.run([functools.partial(train, changed, root)])
                gains.setdefault(remedy.kind, []).append((remedy.gain, after / rate))
                actions[remedy.kind] = remedy.action
    if record:
        kept = msgspec.structs.replace(profile, pid=1, command="", moments=[], recent=None, slowest=[])
        (record / f"{name}.json").write_bytes(msgspec.json.encode(kept) + b"\n")
    print(f"{name}: named {planted} in {named.count(planted)} of {repeats} runs. {verdict.evidence}")
    for kind, pairs in gains.items():
        promised, measured = (_spread(column) for column in zip(*pairs, strict=True))
        print(f"  promised {promised}, measured {measured}: {actions[kind]}", flush=True)


def _spread(values: tuple[float, ...]) -> str:
    return f"{statistics.median(values):.2f}x ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("photos", type=Path, help="a folder of real photos, which is only read")
    arguments.add_argument("--repeats", type=int, default=3)
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments.add_argument("--record", type=Path, help="a folder for each case's last profile")
    options = arguments.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="potluck-benchmark-") as folder:
        write_files(options.photos, Path(folder), options.cases)
        for name in options.cases:
            run_case(name, Path(folder), options.repeats, options.record)


if __name__ == "__main__":
    main()
