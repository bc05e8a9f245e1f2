"""One job of `benchmarks.training`. It keeps its model, which is warm before any clock starts."""

import functools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torchvision import models

import potluck
from benchmarks.jobs import JobSpec, serve
from benchmarks.runner import dataset as image_folder
from potluck.cli.demo.job_group import TimedEpoch

_WARM_UP_STEPS = 3


class Training:
    """ResNet-50 with SGD, in bfloat16 and channels-last order."""

    def __init__(self, device: str, batch_size: int) -> None:
        torch.backends.cudnn.benchmark = True
        self._device = torch.device(device)
        self._model = models.resnet50().to(device, memory_format=torch.channels_last)
        self._optimizer = torch.optim.SGD(self._model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
        self.batch = torch.randn(batch_size, 3, 224, 224).to(device), torch.arange(batch_size).to(device) % 10
        self.epoch([self.batch] * _WARM_UP_STEPS)

    def epoch(self, batches: Iterable[Any]) -> int:
        """Returns the number of samples, once the GPU has finished with them."""
        samples = 0
        for images, labels in batches:
            images = images.to(self._device, non_blocking=True).contiguous(memory_format=torch.channels_last)
            labels = labels.to(self._device, non_blocking=True)
            with torch.autocast(self._device.type, torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(self._model(images), labels)
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            samples += len(labels)
        loss.item()
        return samples


_training_for = functools.cache(Training)


def _prepare(spec: JobSpec) -> tuple[Any, Training]:
    return image_folder(spec), _training_for(spec.extras["device"], spec.batch_size)


def _timings(spec: JobSpec, prepared: tuple[Any, Training]) -> Iterator[TimedEpoch]:
    dataset, training = prepared
    began, reused = time.monotonic(), 0
    torch.manual_seed(spec.seed)
    loader: Any = [training.batch] * (len(dataset) // spec.batch_size)
    if spec.extras["loads"]:
        cls = potluck.DataLoader if spec.potluck else torch.utils.data.DataLoader
        loader = cls(
            dataset, spec.batch_size, True, num_workers=spec.workers, pin_memory=True, drop_last=True
        )
    for _ in range(spec.epochs):
        samples, before = training.epoch(loader), reused
        ended, reused = time.monotonic(), loader.stats().reused if spec.potluck else 0
        yield TimedEpoch(began, ended, samples, 0, reused - before, "")
        began = ended


if __name__ == "__main__":
    serve(_prepare, _timings)
