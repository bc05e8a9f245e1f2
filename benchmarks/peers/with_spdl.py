"""SPDL, as its best practices have it: FFmpeg's filters on each image, and no tensor before the batch."""

import random
from collections.abc import Iterable, Iterator
from typing import Any

import spdl.io
import torch
from spdl.pipeline import PipelineBuilder

from benchmarks.jobs import JobSpec
from benchmarks.peers.recipe import SIDE, crop_box, list_files, normalised


def prepare(spec: JobSpec) -> list[tuple[str, int]]:
    torch.set_num_threads(1)  # The pipeline's threads fill the cores.
    random.seed(spec.seed)
    files = list_files(spec.folder)
    spdl.io.demux_image(files[0][0])  # SPDL imports its libraries on first use.
    return files


def _decode(file: tuple[str, int]) -> tuple[Any, int]:
    packets = spdl.io.demux_image(file[0])
    left, top, width, height = crop_box(packets.width, packets.height, random.uniform)
    filters = [f"crop={width}:{height}:{left}:{top}", f"scale={SIDE}:{SIDE}:flags=bilinear"]
    filters += ["hflip"] * (random.random() < 0.5) + ["format=pix_fmts=rgb24"]
    return spdl.io.decode_packets(packets, filter_desc=",".join(filters)), file[1]


def _collate(samples: list[tuple[Any, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    frames, labels = map(list, zip(*samples, strict=True))
    return normalised(spdl.io.to_torch(spdl.io.convert_frames(frames))), torch.tensor(labels)


def _decode_and_collate(files: list[tuple[str, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    return _collate([_decode(file) for file in files])


def _epoch(spec: JobSpec, files: list[tuple[str, int]]) -> Iterator[Any]:
    threads = spec.extras["threads"]
    builder = PipelineBuilder().add_source(random.sample(files, len(files)))
    if spec.extras["task"] == "batch":
        builder = builder.aggregate(spec.batch_size).pipe(_decode_and_collate, concurrency=threads)
    else:
        builder = builder.pipe(_decode, concurrency=threads).aggregate(spec.batch_size).pipe(_collate)
    pipeline = builder.add_sink(spec.extras["prefetch"]).build(num_threads=threads + 1)
    with pipeline.auto_stop():
        yield from pipeline.get_iterator()


def epochs(spec: JobSpec, files: list[tuple[str, int]]) -> Iterator[Iterable[Any]]:
    while True:
        yield _epoch(spec, files)
