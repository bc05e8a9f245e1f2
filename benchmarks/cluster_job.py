"""One job of the cluster's benchmark. After each batch it adds its totals to a file."""

import argparse
import functools
import json
import time

from PIL import Image
from torch import Generator
from torchvision import datasets
from torchvision.datasets.folder import pil_loader

import potluck
from potluck.cli.demo.job import imagenet_recipe
from potluck.cluster.borrowing import Borrowing
from potluck.loader.autoscale import autoscaler


def read_slowly(wait_s: float, path: str) -> Image.Image:
    time.sleep(wait_s)
    return pil_loader(path)


def keep_nothing_at_home(borrowing: Borrowing, workers: int, ready: int, available: int) -> None:
    borrowing.actors, borrowing.own_weight = available, 1e-6


def main() -> None:
    arguments = argparse.ArgumentParser()
    arguments.add_argument("folder")
    arguments.add_argument("log")
    arguments.add_argument("--cap", type=int, default=1, help="on the local workers")
    arguments.add_argument("--wait", type=float, default=0, help="seconds for each file")
    arguments.add_argument("--epochs", type=int, default=1000)
    arguments.add_argument("--seed", type=int, default=0)
    arguments.add_argument("--cluster")
    arguments.add_argument("--all-remote", action="store_true")
    options = arguments.parse_args()
    autoscaler._most_workers = lambda _: options.cap
    if options.all_remote:
        Borrowing.decide = keep_nothing_at_home
    read = functools.partial(read_slowly, options.wait) if options.wait else pil_loader
    loader = potluck.DataLoader(
        datasets.ImageFolder(options.folder, imagenet_recipe(), loader=read),
        batch_size=32,
        shuffle=True,
        num_workers="auto",
        generator=Generator().manual_seed(options.seed),
        cluster=options.cluster,
    )
    with open(options.log, "a", buffering=1) as log:
        for _ in range(options.epochs):
            for _ in loader:
                print(json.dumps({"at": time.monotonic(), **dict(loader.stats())}), file=log)


if __name__ == "__main__":
    main()
