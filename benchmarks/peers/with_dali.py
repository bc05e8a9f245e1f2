"""NVIDIA DALI on the CPU, with the operators of its ResNet-50 example. It decodes only the crop."""

from collections.abc import Iterable, Iterator
from typing import Any

from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.plugin.pytorch import DALIClassificationIterator, LastBatchPolicy

from benchmarks.jobs import JobSpec
from benchmarks.peers.recipe import AREA, ATTEMPTS, MEAN, RATIO, SIDE, STD, list_files


def prepare(spec: JobSpec) -> list[tuple[str, int]]:
    return list_files(spec.folder)


@pipeline_def(device_id=None)
def _pipeline(files: list[tuple[str, int]], mmap: bool) -> tuple[Any, Any]:
    paths, classes = map(list, zip(*files, strict=True))
    contents, labels = fn.readers.file(
        files=paths, labels=classes, shuffle_after_epoch=True, dont_use_mmap=not mmap, name="files"
    )
    crops = fn.decoders.image_random_crop(
        contents, device="cpu", random_area=AREA, random_aspect_ratio=RATIO, num_attempts=ATTEMPTS
    )
    images = fn.crop_mirror_normalize(
        fn.resize(crops, size=(SIDE, SIDE), interp_type=types.INTERP_TRIANGULAR),
        mirror=fn.random.coin_flip(),
        mean=[255 * value for value in MEAN],
        std=[255 * value for value in STD],
        dtype=types.FLOAT,
        output_layout="CHW",
    )
    return images, labels


def epochs(spec: JobSpec, files: list[tuple[str, int]]) -> Iterator[Iterable[Any]]:
    pipeline = _pipeline(
        files,
        spec.extras["mmap"],
        batch_size=spec.batch_size,
        num_threads=spec.extras["threads"],
        prefetch_queue_depth=spec.extras["prefetch"],
        seed=spec.seed,
    )
    loader = DALIClassificationIterator(
        pipeline, reader_name="files", last_batch_policy=LastBatchPolicy.PARTIAL, auto_reset=True
    )
    while True:
        yield ((batch["data"], batch["label"]) for (batch,) in loader)
