"""Three networks that train at once on Fashion-MNIST, under torch's loader and under each `share`.

python -m benchmarks.convergence
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import torch

from benchmarks import convergence_report as report
from benchmarks.common import describe_machine
from benchmarks.convergence_data import test_tensors, training_files
from benchmarks.convergence_jobs import POOL, Training, trainers

# The counts that must be above zero in every run, or it would say nothing about sharing.
EXERCISED = {
    "exact": ["reused"],
    "order": ["reused", "reordered"],
    "all": ["reused", "reordered", "steps_reused"],
}
IDENTICAL = ("exact", "none")


def faults(run: Sequence[Training], under_torch: Sequence[Training]) -> Iterator[str]:
    loader = run[0].loader
    where = f'share="{loader}", repeat {run[0].repeat}'
    for count in EXERCISED.get(loader, []):
        if not report.total(run, count):
            yield f"{where}: `{count}` is 0 in every job. The pool may be too small; raise --images."
    for ours, theirs in zip(run, under_torch, strict=True):
        if loader in IDENTICAL and ours.losses != theirs.losses:
            yield f"{where}: the losses of the {ours.network} differ from those under torch's loader."


def parse_options() -> argparse.Namespace:
    arguments = argparse.ArgumentParser(description=__doc__)
    source = Path("/usr/share/datasets/fashion-mnist")
    arguments.add_argument("--source", type=Path, default=source, help="the folder of the four .gz files")
    arguments.add_argument("--images", type=int, default=3200, help="for training, up to 60000")
    arguments.add_argument("--test-images", type=int, default=10000, help="up to 10000")
    arguments.add_argument("--epochs", type=int, default=4)
    arguments.add_argument("--repeats", type=int, default=5, help="each with a new seed for every network")
    arguments.add_argument("--chart", type=Path, default=Path("convergence.png"))
    arguments.add_argument("--json", type=Path, help="a file for every loss, accuracy and count")
    options = arguments.parse_args()
    if not options.source.is_dir():
        arguments.error(f"{options.source} is missing. Install dataset-fashion-mnist, or give --source.")
    if options.repeats < 2:
        arguments.error(f"--repeats is {options.repeats}, and a spread needs at least 2.")
    return options


def measure(options: argparse.Namespace) -> Iterator[list[Training]]:
    test = test_tensors(options.source, options.test_images)
    with (
        training_files(options.source, options.images) as files,
        trainers(files, test, options.epochs) as run,
    ):
        megabytes = files.decoded_bytes / 1e6
        print(f"{files.count:,} files, {megabytes:,.0f} MB decoded, a pool of {megabytes * POOL:,.0f} MB")
        for repeat in range(options.repeats):
            for loader in report.LOADERS:
                trainings = run(loader, repeat)
                finals = ", ".join(f"{training.accuracies[-1]:.2f}" for training in trainings)
                print(f"repeat {repeat}, {loader}: {finals}", flush=True)
                yield trainings


def main() -> None:
    options = parse_options()
    print(describe_machine(), flush=True)
    torch.set_num_threads(1)  # The jobs inherit it.
    runs = {(run[0].loader, run[0].repeat): run for run in measure(options)}
    trainings = [training for run in runs.values() for training in run]
    report.print_accuracies(trainings)
    report.print_counts(trainings)
    if options.json:
        options.json.write_bytes(msgspec.json.encode(trainings))
    report.draw(trainings, options.chart)
    if found := [fault for (_, repeat), run in runs.items() for fault in faults(run, runs["torch", repeat])]:
        raise SystemExit("\n".join(found))
    print('Every run shared what its setting allows. "exact" and "none" gave torch\'s loss at every batch.')


if __name__ == "__main__":
    main()
