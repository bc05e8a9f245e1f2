"""One job of `benchmarks.training`. It keeps its model, which is warm before any clock starts."""

import functools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import torch
from torchvision import models

import potluck
from potluck.cli.demo.job import image_folder
from potluck.cli.demo.race import Heat, TimedEpoch, Update, now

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


def _laps(heat: Heat, dataset: Any, training: Training) -> Iterator[TimedEpoch]:
    began, reused = now(), 0
    torch.manual_seed(heat.seed)
    loader: Any = [training.batch] * (len(dataset) // heat.batch_size)
    if heat.extras["loads"]:
        cls = potluck.DataLoader if heat.potluck else torch.utils.data.DataLoader
        loader = cls(
            dataset, heat.batch_size, True, num_workers=heat.workers, pin_memory=True, drop_last=True
        )
    for _ in range(heat.epochs):
        samples, before = training.epoch(loader), reused
        ended, reused = now(), loader.stats().reused if heat.potluck else 0
        yield TimedEpoch(began, ended, samples, 0, reused - before, "")
        began = ended


def _say(update: Update) -> None:
    os.write(sys.stdout.fileno(), msgspec.json.encode(update) + b"\n")


def serve() -> None:
    training_for = functools.cache(Training)
    _say(Update(waiting=True))
    for line in sys.stdin.buffer:
        heat = msgspec.json.decode(line, type=Heat)
        os.environ.update(heat.environment)
        dataset, training = image_folder(heat), training_for(heat.extras["device"], heat.batch_size)
        _say(Update(waiting=True))
        sys.stdin.buffer.readline()
        for lap in _laps(heat, dataset, training):
            _say(Update(lap=lap))
        _say(Update(waiting=True))


if __name__ == "__main__":
    serve()
