"""torch's loader."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from benchmarks.jobs import JobSpec
from benchmarks.peers import data


def prepare(spec: JobSpec) -> torch.utils.data.Dataset:
    return data.dataset(spec.extras["data"], spec.folder, spec.extras["size"], spec.extras)


def arguments(spec: JobSpec) -> dict[str, Any]:
    setting = spec.extras
    given = {"batch_size": spec.batch_size, "shuffle": True}
    if not setting["workers"]:
        return given
    return given | {
        "num_workers": setting["workers"],
        "prefetch_factor": setting["prefetch"],
        "persistent_workers": setting.get("persistent", True),
    }


def epochs(spec: JobSpec, dataset: torch.utils.data.Dataset) -> Iterator[Iterable[Any]]:
    return itertools.repeat(torch.utils.data.DataLoader(dataset, **arguments(spec)))
