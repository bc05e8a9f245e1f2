"""What the benchmarks share: their files, their command line, a run on an empty pool and their table."""

import argparse
import contextlib
import platform
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace
from PIL import Image

from benchmarks.jobs import JobSpec
from potluck.cli.demo.job_group import JobGroup, Result, private_server
from potluck.cli.demo.photos import find_images
from potluck.machine.cpus import allowed_cpus


def parser(description: str, cases: Sequence[str]) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("photos", type=Path, help="a folder of real photos, which is only read")
    arguments.add_argument("--files", type=int, default=3000, help="distinct files to make from them")
    arguments.add_argument("--repeats", type=int, default=3)
    arguments.add_argument("--cases", nargs="+", choices=cases, default=cases)
    return arguments


@dataclass
class Files:
    folder: str
    count: int
    decoded_bytes: int


@contextlib.contextmanager
def distinct_files(photos: Path, count: int) -> Iterator[Files]:
    """Copies of the photos with different bytes appended: each decodes alike and has a key of its own."""
    originals = find_images(photos)[:count]
    sizes = []
    for path in originals:
        with Image.open(path) as image:
            sizes.append(image.width * image.height * len(image.getbands()))
    with tempfile.TemporaryDirectory(prefix="potluck-benchmark-") as folder:
        for number in range(count):
            original = originals[number % len(originals)]
            copy = Path(folder, f"class{number % 10}", f"{number:06}{original.suffix}")
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(original.read_bytes() + str(number).encode())
        yield Files(folder, count, sum(sizes[number % len(sizes)] for number in range(count)))


def run_cold(group: JobGroup, files: Files, pool: float | None, specs: Sequence[JobSpec]) -> Result:
    """With a new server, whose pool holds this share of the decoded files, or else has the default size."""
    with private_server(None if pool is None else int(files.decoded_bytes * pool)) as environment:
        return group.run([replace(spec, environment=environment | spec.environment) for spec in specs])


def describe_machine() -> str:
    models = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")
    ]
    cpu = models[0].partition(":")[2].strip() if models else platform.machine()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchvision", "pillow"))
    return f"{cpu}, {len(allowed_cpus())} cores; Python {platform.python_version()}, {libraries}"


def print_ratio(case: str, rates: Sequence[tuple[float, float]], target: float | None) -> None:
    """`rates` has torch's and Potluck's for each repeat. The ratios are taken within a repeat."""
    ratios = sorted(ours / theirs for theirs, ours in rates)
    theirs, ours = (statistics.median(column) for column in zip(*rates, strict=True))
    spread = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    aim = f", target {target}x" if target else ""
    print(f"{case}: torch {theirs:,.0f}/s, Potluck {ours:,.0f}/s, {spread}{aim}", flush=True)
