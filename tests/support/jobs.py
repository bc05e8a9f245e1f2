"""Training-like jobs in processes of their own, which outlast a test because importing torch is slow."""

import contextlib
import json
import os
import sys

import torch
import xxhash
from torchvision import datasets, transforms

import potluck
from potluck.machine.timeouts import timeouts
from tests.support.parity import describe, seed_everything
from tests.support.processes import start_script


def make_dataset(folder, count):
    steps = [
        transforms.RandomResizedCrop(48),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    dataset = datasets.ImageFolder(folder, transforms.Compose(steps))
    dataset.samples = dataset.samples[:: len(dataset) // count][:count]
    return dataset


def make_loader(loader_class, folder, count, seed):
    seed_everything(seed)
    return loader_class(make_dataset(folder, count), 4, shuffle=True, num_workers=2)


def digest(loader, after_batch=lambda: None):
    total = xxhash.xxh3_128()
    for batch in loader:
        total.update(repr(describe(batch)).encode())
        after_batch()
    total.update(repr(describe(torch.get_rng_state())).encode())
    return total.hexdigest()


def _wait_for_others():
    print("null", flush=True)
    sys.stdin.readline()


def _run_epoch(request):
    os.environ.update(request["environment"])
    loader = make_loader(potluck.DataLoader, request["folder"], request["count"], request["seed"])
    _wait_for_others()
    found = digest(loader, _wait_for_others) if request["in_step"] else digest(loader)
    return {"digest": found, "decoded": loader.stats().decoded, "reused": loader.stats().reused}


def serve():
    timeouts.job_reply_s = timeouts.worker_reply_s = 30  # A busy machine must not pass for a paused server.
    for line in sys.stdin:
        print(json.dumps(_run_epoch(json.loads(line))), flush=True)


class Jobs(contextlib.ExitStack):
    def __init__(self, count):
        super().__init__()
        self._processes = []
        for _ in range(count):
            self._processes.append(
                self.enter_context(start_script("from tests.support import jobs; jobs.serve()"))
            )
            self.callback(self._processes[-1].kill)

    def run(self, folder, count, seeds, in_step=False):
        """One epoch each, started together. With `in_step` they wait for each other after every batch."""
        environment = {name: os.environ[name] for name in ("POTLUCK_HOME", "POTLUCK_MEMORY")}
        request = {"folder": str(folder), "count": count, "in_step": in_step, "environment": environment}
        results = self._exchange([request | {"seed": seed} for seed in seeds])
        while not any(results):
            results = self._exchange(results)
        return results

    def _exchange(self, messages):
        for process, message in zip(self._processes, messages, strict=True):
            print(json.dumps(message), file=process.stdin, flush=True)
        return [self._read(process) for process in self._processes]

    def _read(self, process):
        line = process.stdout.readline()
        assert line, process.stderr.read()
        return json.loads(line)
