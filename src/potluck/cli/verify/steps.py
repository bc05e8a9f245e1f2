"""Finding the step at which two passes begin to differ.

The passes are repeated with a probe in each chain, one step later each time. A probe draws nothing and
changes nothing, and the steps before it are still fused and shared.
"""

import functools
import gc
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import get_worker_info

from potluck.cli.verify.fields import fields_of
from potluck.cli.verify.passes import run_pass
from potluck.client.home import Home
from potluck.pipeline.chains.reading import steps_of
from potluck.transforms.shortcuts.table import V1, V2

_Log = dict[tuple[int, int], list[int]]  # Digests, by chain and worker.


@dataclass
class _Probe:
    log: Path
    chain: int

    def __call__(self, *values: Any) -> Any:
        worker = get_worker_info()
        digest = xxhash.xxh3_64_intdigest(ascii(list(fields_of(values))).encode())
        with self.log.open("ab", buffering=0) as file:
            file.write(b"%d %d %d\n" % (self.chain, worker.id if worker else 0, digest))
        return values if len(values) > 1 else values[0]


def find_step(loader: TorchLoader[Any], home: Home | None, batches: int, scratch: Path) -> str:
    """Say where a pass through torch first differs from one through Potluck with `home`, or else torch."""
    chains, file = _chains(), scratch / "probes"
    suspects, early = set(range(len(chains))), False
    position = 0
    while suspects := {number for number in suspects if position <= len(chains[number].transforms)}:
        insert = functools.partial(_insert, {number: chains[number] for number in suspects}, position, file)
        logs = []
        for side in (None, home):
            file.write_bytes(b"")
            run_pass(loader, side, batches, insert)
            logs.append(_read_log(file))
        diverged = _diverged(*logs)
        if diverged and position:
            step = chains[min(diverged)].transforms[position - 1]
            return f"step {position} of its Compose, {getattr(step, '__name__', type(step).__name__)}"
        early = early or bool(diverged)
        suspects = {number for number, _ in logs[0]} - diverged
        position += 1
    if early:
        return "before the Compose's first step: the sampler, the decode or the dataset's own code"
    return "no single step of a torchvision Compose; look at the dataset's own code and collate_fn"


def _chains() -> list[Any]:
    """Return every `Compose` in the process, since a dataset may reach its own by a closure or a global."""
    classes = tuple(sys.modules[name].Compose for name in (V1, V2) if name in sys.modules)
    return [thing for thing in gc.get_objects() if issubclass(type(thing), classes) and steps_of(thing)]


def _read_log(file: Path) -> _Log:
    log: _Log = defaultdict(list)
    for line in file.read_bytes().split(b"\n")[:-1]:
        chain, worker, digest = map(int, line.split())
        log[chain, worker].append(digest)
    return log


def _insert(chains: dict[int, Any], position: int, file: Path) -> None:
    for number, chain in chains.items():
        chain.transforms = [*chain.transforms[:position], _Probe(file, number), *chain.transforms[position:]]


def _diverged(one: _Log, other: _Log) -> set[int]:
    """Return the chains whose digests differ. Workers run ahead unevenly, so only what both have counts."""
    return {key[0] for key in one if any(a != b for a, b in zip(one[key], other[key], strict=False))}
