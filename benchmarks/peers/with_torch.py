"""torch's loader."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from benchmarks.peers import data
from potluck.cli.demo.race import Heat


def prepare(heat: Heat) -> torch.utils.data.Dataset:
    if heat.extras.get("gpu"):
        torch.zeros(1, device="cuda")
    return data.dataset(heat.extras["data"], heat.folder, heat.extras["size"], heat.extras)


def arguments(heat: Heat) -> dict[str, Any]:
    setting = heat.extras
    given = {"batch_size": heat.batch_size, "shuffle": True, "pin_memory": bool(setting.get("gpu"))}
    if not setting["workers"]:
        return given
    return given | {
        "num_workers": setting["workers"],
        "prefetch_factor": setting["prefetch"],
        "persistent_workers": setting.get("persistent", True),
    }


def epochs(heat: Heat, dataset: torch.utils.data.Dataset) -> Iterator[Iterable[Any]]:
    return epochs_of(heat, torch.utils.data.DataLoader(dataset, **arguments(heat)))


def epochs_of(heat: Heat, loader: torch.utils.data.DataLoader) -> Iterator[Iterable[Any]]:
    while True:
        yield _on_gpu(loader) if heat.extras.get("gpu") else loader


def _on_gpu(loader: torch.utils.data.DataLoader) -> Iterator[Any]:
    for batch in loader:
        yield [tensor.to("cuda", non_blocking=True) for tensor in batch]
    torch.cuda.synchronize()
