"""Packing a dataset for other nodes, and checking there that they would make the same samples."""

import io
import os
import pickle
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from potluck.loader.epoch.failures import summary
from potluck.loader.epoch.numbering import SampleNumbering
from potluck.loader.workers.messages import WorkerConfig
from potluck.machine.sizes import Size
from potluck.patches.decoders import DECODERS

# Modules whose version may change a sample. The first are compared before the dataset is opened.
FOUNDATIONS = ("potluck", "torch", "torchvision", "PIL", "numpy")
LIBRARIES = (
    *FOUNDATIONS,
    *sorted({decoder.module.partition(".")[0] for decoder in DECODERS} - {*FOUNDATIONS}),
    *("albumentations", "datasets", "kornia", "librosa", "monai", "scipy", "skimage"),
    *("timm", "tokenizers", "torchaudio", "transformers"),
)
_FILES_LISTED = 256


class DatasetBundle(NamedTuple):
    """All that a node needs to make a loader's samples, and what it must have in common with the trainer."""

    code: bytes  # The dataset and `worker_init_fn`.
    batched: bool
    base_seed: int
    worker_count: int
    is_pooled: bool
    memory: Size | None
    hint: str
    length: int
    folder: str
    module_path: list[str]
    versions: dict[str, str]
    files: dict[str, int]  # Some of the dataset's, with their sizes.


def packed(
    config: WorkerConfig, samples: SampleNumbering, memory: Size | None, arrays: list[Any] | None = None
) -> bytes:
    """Return the pickled bundle of the dataset as it is now. Its tensors and arrays are added to `arrays`."""
    import cloudpickle

    class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            is_array = isinstance(obj, np.ndarray) or (isinstance(obj, torch.Tensor) and obj.is_cpu)
            if is_array and arrays is not None:
                arrays.append(obj)
            return super().reducer_override(obj)

    try:
        _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump((config.dataset, config.init_fn))
    except Exception as error:
        raise RuntimeError(
            "cluster= sends the dataset and worker_init_fn to every other node, but they can't be pickled "
            f"on {os.uname().nodename}: {summary(error)}. Open files and connections in __getitem__, not in "
            "__init__."
        ) from error
    bundle = DatasetBundle(
        file.getvalue(),
        config.fetch_options.batched,
        config.base_seed,
        config.worker_count,
        config.ticket is not None,
        memory,
        samples.hint,
        samples.length,
        os.getcwd(),
        [os.path.abspath(folder) for folder in sys.path if not _is_installation(folder)],
        versions(LIBRARIES),
        {path: size for path in samples.some_files(_FILES_LISTED) if (size := size_of(path)) is not None},
    )
    return pickle.dumps(bundle)


def _is_installation(folder: str) -> bool:
    """Return whether the folder holds installed packages. A node uses its own, even if it can see these."""
    prefixes = (os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    return folder.startswith(tuple(prefixes)) or folder.endswith(("/site-packages", "/dist-packages"))


def versions(names: Iterable[str]) -> dict[str, str]:
    """Return the versions of the modules that are imported, without the build: a node need not have CUDA."""
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    return {name: str(version).partition("+")[0] for name, version in found.items() if version}


def size_of(path: str) -> int | None:
    try:
        return os.path.getsize(path)
    except (OSError, ValueError):
        return None


def other_version(bundle: DatasetBundle, names: Iterable[str]) -> str | None:
    """Return which library differs on this node, as a clause that can follow "because"."""
    for name, version in versions(names).items():
        if version != (trainers := bundle.versions.get(name, version)):
            return f"it has {name} {version} and the trainer {trainers}, which may change samples"
    return None


def other_files(bundle: DatasetBundle) -> str | None:
    for path, size in bundle.files.items():
        if (here := size_of(path)) is None:
            return f"it lacks the dataset's file {path!r}"
        if here != size:
            return f"its copy of {path!r} has {here:,} bytes and the trainer's {size:,}"
    return None
