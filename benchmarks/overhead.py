"""Potluck's rate and memory over torch's, with default settings, where Potluck has little or nothing to gain.

python -m benchmarks.overhead

Each run is a new process, with a new server that is already up. Memory is measured in a run of its own, as
reading it takes time: it is the peak PSS of the job's processes and the server, without the pool.
"""

import argparse
import contextlib
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image

Loader = Callable[..., Any]
Run = Callable[[], object]


class Listed(torch.utils.data.Dataset[Any]):
    def __init__(self, paths: list[str], read: Callable[[str], Any]) -> None:
        self.paths, self.read = paths, read

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return self.read(self.paths[index])


def epochs(loader: Any, count: int = 1) -> Run:
    return lambda: sum(1 for _ in range(count) for _ in loader)


def long_list(make: Loader, _: Path) -> Run:
    dataset = Listed([__file__] * 14_200_000, len)
    return lambda: next(iter(make(dataset, 256, shuffle=True, num_workers=2)))


def persistent(make: Loader, _: Path, count: int = 50, context: str | None = None) -> Run:
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    loaders = [make([torch.zeros(3, 224, 224)] * 8, 4, **options) for _ in range(count)]
    return lambda: [epochs(loader)() for _ in range(3) for loader in loaders]


def opencv(make: Loader, folder: Path) -> Run:
    import cv2

    cv2.setNumThreads(0)
    paths = sorted(map(str, folder.glob("small/*/*")))
    return epochs(
        make(Listed(paths, lambda path: cv2.resize(cv2.imread(path), (224, 224))), 32, num_workers=2)
    )


def photos(make: Loader, folder: Path, batch_size: int, count: int) -> Run:
    from torchvision import datasets, transforms

    recipe = transforms.Compose([transforms.RandomResizedCrop(224), transforms.ToTensor()])
    return epochs(make(datasets.ImageFolder(folder, recipe), batch_size, shuffle=True, num_workers=2), count)


TEXT = ["hello world " * 50] * 80_000
CASES: dict[str, Callable[[Loader, Path], Run]] = {
    "text": lambda make, _: epochs(make(TEXT, 8, num_workers=2, collate_fn=list)),
    "text-alone": lambda make, _: epochs(make(TEXT, 8, collate_fn=list), 5),
    "unbatched": lambda make, _: epochs(make(range(10_000), None, num_workers=2)),
    "unbatched-alone": lambda make, _: epochs(make(range(50_000), None)),
    "tiny-batches": lambda make, _: epochs(make([(torch.ones(8), 1)] * 4000, 2, num_workers=2)),
    "tiny-batches-alone": lambda make, _: epochs(make([(torch.ones(8), 1)] * 40_000, 2)),
    "tiny-epochs": lambda make, _: epochs(make(range(8), 4, shuffle=True, num_workers=2), 40),
    "tiny-epochs-persistent": lambda make, _: epochs(
        make(range(8), 4, shuffle=True, num_workers=2, persistent_workers=True), 600
    ),
    "tiny-epochs-alone": lambda make, _: epochs(make(range(8), 4, shuffle=True), 5000),
    "long-list": long_list,
    "persistent": persistent,
    "persistent-forkserver": lambda make, folder: persistent(make, folder, 2, "forkserver"),
    "short-photo-epochs": lambda make, folder: photos(make, folder / "few", 32, 10),
    "opencv": opencv,
    "24-megapixels": lambda make, folder: photos(make, folder / "large", 4, 1),
}
# The folder that a case reads, its number of files, and their width and height.
FILES = {
    "short-photo-epochs": ("few", 128, 500, 375),
    "opencv": ("small", 2000, 500, 375),
    "24-megapixels": ("large", 32, 6000, 4000),
}


def write_photos(root: Path, name: str, count: int, width: int, height: int) -> None:
    """Write copies of one noisy picture, each with other bytes after its end, and so a key of its own."""
    noise = np.random.default_rng(0).integers(0, 256, (height // 6, width // 6, 3), np.uint8)
    (folder := root / name / "class").mkdir(parents=True)
    Image.fromarray(noise).resize((width, height)).save(first := folder / "0.jpg", quality=90)
    for number in range(1, count):
        (folder / f"{number}.jpg").write_bytes(first.read_bytes() + str(number).encode())


def job(case: str, name: str, folder: str) -> None:
    """Run a case and print its seconds, then stay until the input ends. Torch's run never imports Potluck."""
    make = __import__("potluck").DataLoader if name == "potluck" else torch.utils.data.DataLoader
    list(make(range(1)))
    run = CASES[case](make, Path(folder))
    began = time.perf_counter()
    run()
    print(time.perf_counter() - began, flush=True)
    sys.stdin.read()


def pss(pid: int) -> int:
    """Return a process's proportional set size in kB, without its share of the pool."""
    total, is_pool = 0, False
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
            if line.startswith("Pss:"):
                total += 0 if is_pool else int(line.split()[1])
            elif not line[0].isupper():
                is_pool = "potluck-pool" in line
    return total


def processes_of(home: str) -> list[int]:
    """Return the processes that have this `POTLUCK_HOME`: a job's, and its server, which is not its child."""
    found = psutil.process_iter(["environ"])
    return [one.pid for one in found if (one.info["environ"] or {}).get("POTLUCK_HOME") == home]


def measure(case: str, name: str, folder: str, memory: bool) -> float:
    """Return a run's seconds, or with `memory` its peak in kB."""
    command = [sys.executable, "-m", "benchmarks.overhead", "--job", case, name, folder]
    with tempfile.TemporaryDirectory(prefix="potluck-benchmark-") as home:
        environment, peak = os.environ | {"POTLUCK_HOME": home}, 0
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as run:
            assert run.stdout
            while memory:
                is_over = select.select([run.stdout], [], [], 0.05)[0]
                peak = max(peak, sum(map(pss, processes_of(home))))
                if is_over:
                    break
            seconds = float(run.stdout.readline())
        subprocess.run([sys.executable, "-m", "potluck", "stop"], env=environment, capture_output=True)
    return peak if memory else seconds


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--repeats", type=int, default=3)
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    options = arguments.parse_args()
    if options.job:
        job(*options.job)
        return
    from benchmarks.common import describe_machine  # It imports Potluck.

    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="potluck-benchmark-") as folder:
        for case in FILES.keys() & options.cases:
            write_photos(Path(folder), *FILES[case])
        for case in options.cases:
            both = [
                [measure(case, name, folder, memory) for name in ("torch", "potluck")]
                for memory in [True] + [False] * options.repeats
            ]
            (theirs, ours), rates = both[0], sorted(theirs / ours for theirs, ours in both[1:])
            print(
                f"{case}: {statistics.median(rates):.2f}x torch's rate ({rates[0]:.2f} to {rates[-1]:.2f}), "
                f"{ours / theirs:.2f}x its PSS ({ours / 1024:,.0f} and {theirs / 1024:,.0f} MiB)",
                flush=True,
            )


if __name__ == "__main__":
    main()
