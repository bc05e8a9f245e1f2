"""Shared functions for tests. Run as a script, under any name, it is a job that reads commands from stdin."""

import argparse
import collections
import dataclasses
import enum
import functools
import json
import re
import sys

import numpy as np
import torch
from torchvision.transforms import v2

import potluck
from potluck.memo.keys import key_of

ARGS = argparse.Namespace(scale=3, lr=0.1, script=sys.argv[0])
STOP_WORDS = {"a", "an", "the", "of", "and"}
Span = collections.namedtuple("Span", "start end")


class Mode(enum.Enum):
    FAST = 1
    FINE = 2


@dataclasses.dataclass(frozen=True)
class Settings:
    mode: Mode = Mode.FINE
    span: Span = dataclasses.field(default_factory=lambda: Span(0, 3))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.arange(4.0))
        self.settings = Settings()

    @torch.no_grad()
    def forward(self, number):
        return self.weights[slice(*self.settings.span)] * number * self.settings.mode.value


@potluck.shared
def scaled(number, offset=1):
    """Has a docstring."""
    return np.sin(np.arange(4) * number * ARGS.scale) + offset


@potluck.shared(version=2)
def words(number):
    found = re.findall(r"\w+", f"the {number} of us")
    return [word for word in found if word not in STOP_WORDS and word not in {"us", "we", "they"}]


class Calls(torch.utils.data.Dataset):
    def __init__(self, function, inputs=range(8)):
        self.function, self.inputs = function, inputs

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.function(self.inputs[index])


class Methods(Calls):
    def __init__(self):
        super().__init__(None)
        self.factor, self.generator = 2, np.random.default_rng(0)

    @potluck.shared
    def load(self, index):
        return self.times(index)

    def times(self, index):
        return index * self.factor

    def __getitem__(self, index):
        return self.load(index), self.generator.random()


def key(function, *args, **kwargs):
    return key_of(potluck.shared(function), args, kwargs).digest.hex()


def several_keys():
    chain = v2.Compose([v2.Resize(8), v2.ToDtype(torch.float32, scale=True), v2.Lambda(lambda x: x + 1)])
    chain.transforms.append(functools.partial(torch.clamp, min=0))
    functions = [scaled, words, Layer(), Methods().load, functools.partial(scaled, offset=2), chain]
    return [key(function, 5) for function in functions]


def _meet():
    print("null", flush=True)
    sys.stdin.readline()


def serve():
    from benchmarks.audio import run_job

    torch.set_num_threads(1)  # As in the tests, since it is part of a key.
    for line in sys.stdin:
        command = json.loads(line)
        print(json.dumps(run_job(**command, start=_meet) if command else several_keys()), flush=True)


if __name__ == "__main__":
    serve()
