"""Not a loader: only Potluck's JPEG decoder on whole files that are in memory, and storing the output.

There is one job for each core. Nothing is read, parsed, drawn, resized, normalised or sent.
"""

import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.jobs import JobSpec
from benchmarks.peers.recipe import SIDE, list_files
from potluck.decode.jpeg import choice
from potluck.machine.cpus import allowed_cpus

Prepared = tuple[list[tuple[Image.Image, bytes]], np.ndarray]


def prepare(spec: JobSpec) -> Prepared:
    choice.check_decoders()
    contents = [
        Path(path).read_bytes() for path, _ in list_files(spec.folder)[spec.seed :: len(allowed_cpus())]
    ]
    buffers = np.ones((2, spec.batch_size, 3, SIDE, SIDE), np.float32)
    return [(Image.open(io.BytesIO(content)), content) for content in contents], buffers


def _decode(image: Image.Image, content: bytes) -> None:
    if image.format != "JPEG" or choice.decode(image, content) is None:
        Image.open(io.BytesIO(content)).load()


def _epoch(spec: JobSpec, prepared: Prepared) -> Iterator[Any]:
    files, buffers = prepared[0], itertools.cycle(prepared[1])
    for start in range(0, len(files), spec.batch_size):
        batch = files[start : start + spec.batch_size]
        for file in batch * spec.extras["decodes"]:
            _decode(*file)
        for buffer in itertools.islice(buffers, spec.extras["writes"]):
            buffer[: len(batch)].view(np.uint8).fill(1)
            yield (buffer[: len(batch)],)


def epochs(spec: JobSpec, prepared: Prepared) -> Iterator[Iterable[Any]]:
    while True:
        yield _epoch(spec, prepared)
