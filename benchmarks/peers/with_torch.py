"""torch's loader."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from benchmarks.jobs import JobSpec
from benchmarks.peers import data


def prepare(spec: JobSpec) -> torch.utils.data.Dataset:
    if spec.extras.get("gpu"):
        torch.zeros(1, device="cuda")
    return data.dataset(spec.extras["data"], spec.folder, spec.extras["size"], spec.extras)


def arguments(spec: JobSpec) -> dict[str, Any]:
    setting = spec.extras
    given = {"batch_size": spec.batch_size, "shuffle": True, "pin_memory": bool(setting.get("gpu"))}
    if not setting["workers"]:
        return given
    return given | {
        "num_workers": setting["workers"],
        "prefetch_factor": setting["prefetch"],
        "persistent_workers": setting.get("persistent", True),
    }


def epochs(spec: JobSpec, dataset: torch.utils.data.Dataset) -> Iterator[Iterable[Any]]:
    return epochs_of(spec, torch.utils.data.DataLoader(dataset, **arguments(spec)))


def epochs_of(spec: JobSpec, loader: torch.utils.data.DataLoader) -> Iterator[Iterable[Any]]:
    while True:
        yield _on_gpu(loader) if spec.extras.get("gpu") else loader


def _on_gpu(loader: torch.utils.data.DataLoader) -> Iterator[Any]:
    for batch in loader:
        yield [tensor.to("cuda", non_blocking=True) for tensor in batch]
    torch.cuda.synchronize()
