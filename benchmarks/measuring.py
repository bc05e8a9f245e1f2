"""What a loader's measuring of itself costs: epochs with it and with it cut out, in turns.

python -m benchmarks.measuring PHOTOS
"""

import contextlib
import operator
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils.data import TensorDataset
from torchvision import datasets

import potluck
from benchmarks.common import describe_machine, distinct_files, parser
from potluck.cli.demo.job import imagenet_recipe
from potluck.cli.demo.job_group import private_server
from potluck.loader.fetch.timing import BatchTimer
from potluck.loader.session import ServerSession
from potluck.loader.stats import LoaderMetrics
from potluck.machine.timeouts import timeouts

# A dataset, and the workers.
CASES = {
    "photos": ("photos", 2),
    "list": ("list", 2),
    "list-alone": ("list", 0),
    "tensors-alone": ("tensors", 0),
}


def _nothing(timer: BatchTimer, samples: int) -> None:
    pass


@contextlib.contextmanager
def cut_out() -> Iterator[None]:
    """Each hook becomes an empty call. Steps are still timed, since sharing needs it."""
    with (
        mock.patch.object(BatchTimer, "start", bool),
        mock.patch.object(BatchTimer, "stop", _nothing),
        mock.patch.object(BatchTimer, "each", lambda _, indices, fetch: indices),
        mock.patch.object(LoaderMetrics, "count_batch", operator.is_),
        mock.patch.object(ServerSession, "report", lambda _, with_profile: with_profile),
    ):
        yield


def seconds(loader: Any) -> float:
    began = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - began


def compare(loader: Any, seconds_in_all: float) -> list[float]:
    """For each pair of epochs, the share of the rate that measuring took."""
    seconds(loader)
    losses, deadline = [], time.monotonic() + seconds_in_all
    while time.monotonic() < deadline or len(losses) < 4:
        took = {}
        for measured in (True, False)[:: 1 if len(losses) % 2 else -1]:
            with contextlib.nullcontext() if measured else cut_out():
                took[measured] = seconds(loader)
        losses.append(1 - took[False] / took[True])
    return losses


def main() -> None:
    arguments = parser(__doc__, list(CASES))
    arguments.add_argument("--seconds", type=float, default=30, help="for each case")
    arguments.set_defaults(files=384)
    options = arguments.parse_args()
    print(describe_machine())
    rows = torch.rand(20_000, 16), torch.arange(20_000)
    with distinct_files(options.photos, options.files) as files, private_server() as environment:
        os.environ.update(environment)
        os.sync()
        time.sleep(timeouts.file_settle_s)
        made = {
            "photos": datasets.ImageFolder(files.folder, imagenet_recipe()),
            "list": list(zip(rows[0], range(20_000), strict=True)),
            "tensors": TensorDataset(*rows),
        }
        for case in options.cases:
            name, workers = CASES[case]
            loader = potluck.DataLoader(made[name], 32, shuffle=True, num_workers=workers)
            losses = compare(loader, options.seconds)
            low, median, high = statistics.quantiles(losses)
            error = 0.93 * (high - low) / len(losses) ** 0.5  # The median's, were the noise normal.
            print(f"{case}: {median:+.1%} ± {error:.1%} of the rate, over {len(losses)} pairs", flush=True)


if __name__ == "__main__":
    main()
