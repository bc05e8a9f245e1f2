"""One job of `benchmarks.gpu`. It keeps its model, which is warm before any clock starts.

Its extras are `device`; `way`, by which the batches get there; how many `files` it reads; whether it
`trains`; and `later_s`, the least time for its last epoch and those that it adds to fill that time.
"""

import functools
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import xxhash
from torchvision import models

import potluck
from benchmarks import runner
from benchmarks.jobs import JobSpec, serve
from potluck.cli.demo.job_group import TimedEpoch

_IMAGE = 3, 224, 224
_WARM_UP_STEPS = 3
_UNTIMED_EPOCH = 1
_SPARSE = 251  # Reading every value on the CPU would take longer than Potluck takes to make them.


class Training:
    """ResNet-18 with SGD in channels-last order: in bfloat16 on a GPU, and on tiny images on the CPU."""

    def __init__(self, device: str, batch_size: int) -> None:
        torch.backends.cudnn.benchmark = True
        self._model = models.resnet18().to(device, memory_format=torch.channels_last)
        self._optimizer = torch.optim.SGD(self._model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
        self.batch = torch.randn(batch_size, *_IMAGE, device=device), torch.arange(batch_size, device=device)
        for _ in range(_WARM_UP_STEPS if device == "cuda" else 0):
            self.step(*self.batch)

    def step(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        images = images if images.is_cuda else images[..., :32, :32]
        with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
            scores = self._model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(scores, labels)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()


_training_for = functools.cache(Training)


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """Return a random odd number for each value of an image."""
    weights = torch.randint(1 << 31, _IMAGE, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return (weights.flatten() | 1).to(device)


def checksums(images: torch.Tensor, stride: int = 1) -> torch.Tensor:
    """Return a number for each image that depends on the bits and the place of every `stride`th value."""
    bits = images.flatten(1).view(torch.int32)[:, ::stride]
    return (bits * _weights(images.device)[::stride]).sum(1, dtype=torch.int32)


def _prepare(spec: JobSpec) -> tuple[Any, Training | None]:
    dataset, device = runner.dataset(spec), spec.extras["device"]
    del dataset.samples[spec.extras["files"] :]
    training = _training_for(device, spec.batch_size) if spec.extras["trains"] else None
    for place in {"cpu", device}:
        checksums(torch.zeros(1, *_IMAGE, device=place)).cpu()
    if device == "cuda":
        torch._C._host_emptyCache()  # Or a loader would find the last one's page-locked memory ready.
    return dataset, training


def _loader(spec: JobSpec, dataset: Any, training: Training | None) -> Iterable[Any]:
    way = spec.extras["way"]
    if way == "no loader":
        return [training.batch] * (len(dataset) // spec.batch_size)
    ways = {"plain": {}, "pin_memory": {"pin_memory": True}, "device": {"device": spec.extras["device"]}}
    cls = potluck.DataLoader if spec.potluck else torch.utils.data.DataLoader
    workers = {"num_workers": spec.workers, "persistent_workers": training is None}
    return cls(dataset, spec.batch_size, shuffle=True, **workers, **ways[way])


def _epoch(batches: Iterable[Any], device: str, stride: int, training: Training | None) -> torch.Tensor:
    """Return each sample's checksum and label, once the device has finished with them all."""
    seen = []
    for batch in batches:
        images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
        seen.append(torch.stack([checksums(images, stride), labels.int()], 1))
        if training:
            training.step(images, labels)
    return torch.cat(seen).cpu()


def _timings(spec: JobSpec, prepared: tuple[Any, Training | None]) -> Iterator[TimedEpoch]:
    device = "cpu" if spec.extras["way"] == "plain" else spec.extras["device"]
    torch.manual_seed(spec.seed)
    number, reused, later_s, began = 0, 0, 0.0, time.monotonic()
    loader: Any = _loader(spec, *prepared)
    while number < spec.epochs or later_s < spec.extras["later_s"]:
        stride = _SPARSE if device == "cpu" and number != _UNTIMED_EPOCH else 1
        seen, before = _epoch(loader, device, stride, prepared[1]), reused
        ended, reused = time.monotonic(), loader.stats().reused if spec.potluck else 0
        yield TimedEpoch(began, ended, len(seen), 0, reused - before, xxhash.xxh3_128_hexdigest(seen.numpy()))
        number += 1
        later_s += ended - began if number >= spec.epochs else 0
        began = ended


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # As under torchrun. The checksums must not take the workers' cores.
    serve(_prepare, _timings)
