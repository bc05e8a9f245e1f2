"""This machine, as stored tunings know it."""

import functools
import os
from pathlib import Path

from potluck.machine.cpus import usable_cpus
from potluck.machine.memory import memory_limit
from potluck.stored.tunings import Machine

_NVIDIA = Path("/proc/driver/nvidia/gpus")


def this_machine() -> Machine:
    return Machine(cpus=usable_cpus(), memory=memory_limit(), devices=_devices())


def _devices() -> tuple[str, ...]:
    """Return the visible GPUs' models from the driver's files. Asking torch would start CUDA."""
    models = _installed_models()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return models
    chosen = [name for name in map(str.strip, visible.split(",")) if name and not name.startswith("-")]
    return models[: len(chosen)]


@functools.cache
def _installed_models() -> tuple[str, ...]:
    try:
        texts = [file.read_text(errors="replace") for file in _NVIDIA.glob("*/information")]
    except OSError:
        return ()
    fields = (line.partition(":") for text in texts for line in text.splitlines())
    return tuple(sorted(value.strip() for name, _, value in fields if name == "Model"))
