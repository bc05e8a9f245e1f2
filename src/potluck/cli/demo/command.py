"""`potluck demo`: the same three jobs, under torch's loader and then under Potluck."""

import contextlib
import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from potluck.cli.demo import photos
from potluck.cli.demo.job_group import JobGroup, JobSpec, Result, private_server
from potluck.machine.cpus import allowed_cpus
from potluck.machine.environment import pool_memory
from potluck.machine.linux import unsupported
from potluck.machine.notices import printable
from potluck.transforms import kernels

_JOBS = 3
_WORKERS = 2
_MOST_IMAGES = 6000
_MOST_EPOCHS = 5


def run_demo(folder: Path | None, seconds: float, console: Console) -> bool:
    """Run the demo, and return whether both loaders gave equal batches."""
    if reason := unsupported():
        raise ValueError(f"The demo can't run here: {reason}.")
    pool_memory()  # A mistake in it is reported here, and not by each job.
    with tempfile.TemporaryDirectory(prefix="potluck-demo-") as scratch:
        files, epochs = _choose_images(folder, seconds, Path(scratch))
        images = _link_as_image_folder(files, Path(scratch, "images"))
        source = f"images from {printable(str(folder))}" if folder else "synthetic photo-sized JPEGs"
        console.print(f"{_JOBS} jobs read {len(files):,} {source}, for {epochs} epoch{'s' * (epochs > 1)}.")
        console.print(f"Each has its own seed, {_WORKERS} workers and the ImageNet training recipe.")
        if reason := kernels.unavailable():
            console.print(f"The kernels are off, so Potluck will be slower than it could be. {reason}")
        with private_server() as environment, contextlib.closing(_start_jobs(console)) as group:
            results = []
            for potluck in (False, True):
                spec = JobSpec(images, potluck, 0, epochs, _WORKERS, environment)
                specs = [msgspec.structs.replace(spec, seed=seed) for seed in range(_JOBS)]
                results.append(_run(group, specs, len(files) * epochs, console))
    return _report(results[0], results[1], console)


def _choose_images(folder: Path | None, seconds: float, scratch: Path) -> tuple[list[Path], int]:
    """Return the images and the number of epochs that keep torch's loader busy for about `seconds`."""
    files = photos.find_images(folder) if folder else photos.write_synthetic(scratch / "synthetic", 12)
    sample = list(islice(filter(photos.is_image, files), 12))
    if not sample:
        raise ValueError(f"Pillow can't read any of the {len(files):,} image files in {folder}.")
    cores = min(len(allowed_cpus()), _JOBS * _WORKERS)
    samples = max(4, int(seconds * cores / _JOBS / photos.seconds_per_image(sample)))
    count = min(samples, _MOST_IMAGES)
    if folder is None:
        return photos.write_synthetic(scratch / "synthetic", count), 1
    files = list(islice(filter(photos.is_image, files), count))
    return files, min(_MOST_EPOCHS, max(1, count // len(files)))


def _link_as_image_folder(files: list[Path], root: Path) -> str:
    (root / "all").mkdir(parents=True)
    for number, file in enumerate(files):
        (root / "all" / f"{number:06}{file.suffix}").symlink_to(file.absolute())
    return str(root)


def _start_jobs(console: Console) -> JobGroup:
    with console.status("Starting the jobs"):
        return JobGroup(_JOBS)


def _run(group: JobGroup, specs: Sequence[JobSpec], samples: int, console: Console) -> Result:
    name = "Potluck" if specs[0].potluck else "torch"
    console.print()
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, refresh_per_second=4) as progress:
        bars = [progress.add_task(f"{name:7} job {job + 1}", total=samples) for job in range(len(specs))]
        return group.run(specs, lambda job, count: progress.advance(bars[job], count))


def _report(theirs: Result, ours: Result, console: Console) -> bool:
    if not theirs.total("samples"):
        raise ValueError("Every batch had a damaged image in it, so there is nothing to compare.")
    console.print()
    console.print(f"torch    {theirs.rate():7,.0f} images/s")
    console.print(
        f"Potluck  {ours.rate():7,.0f} images/s  "
        f"({ours.total('decoded'):,} decoded, {ours.total('reused'):,} reused)"
    )
    console.print(f"Speed-up {ours.rate() / theirs.rate():7.1f}x", style="bold")
    equal = theirs.digests() == ours.digests()
    verdict = "are equal, bit for bit." if equal else "DIFFER. That is a fault in Potluck; please report it."
    console.print(f"The batches {verdict}", style="green" if equal else "bold red")
    return equal
