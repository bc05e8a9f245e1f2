"""One pass over a loader's first batches. Each runs in a fork, so all start from the same state."""

import functools
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader as TorchLoader

from potluck.cli.verify.fields import Field, difference, fields_of
from potluck.client.home import Home
from potluck.integrations import adoption
from potluck.loader import DataLoader
from potluck.loader.epoch.seeding import seed_all
from potluck.loader.runtime import LoaderRuntime
from potluck.machine.environment import pool_memory
from potluck.stored.tunings import Setting
from potluck.tuning.trials import copies
from potluck.tuning.trials.isolation import DeadlockError, IsolatedProcess, run_isolated

_SEED = 0
_Setup = Callable[[], None] | None


@dataclass
class Pass:
    """What one pass gave: its batches' digests, how it ended, and Potluck's counts."""

    batches: list[list[Field]] = field(default_factory=list)
    error: tuple[str, str] | None = None  # The type and the last line of the exception that ended it.
    generators: list[Field] = field(default_factory=list)
    decoded: int = 0
    reused: int = 0
    fused: int = 0

    def first_difference(self, other: "Pass") -> tuple[int, str] | None:
        """Return how many batches it takes to show a difference, and its description."""
        for number, (ours, theirs) in enumerate(zip(self.batches, other.batches, strict=False)):
            if what := difference(ours, theirs):
                return number + 1, f"batch {number}: {what}"
        if self._ending() != other._ending():
            number = min(len(self.batches), len(other.batches))
            return number + 1, f"batch {number}: {self._at(number)} against {other._at(number)}"
        what = None if self.error else difference(self.generators, other.generators)
        return (len(self.batches), f"after the last batch: {what}") if what else None

    def _ending(self) -> tuple[int, str | None]:
        return len(self.batches), self.error and self.error[0]

    def _at(self, number: int) -> str:
        if number < len(self.batches):
            return "a batch"
        return f"{self.error[0]} ({self.error[1]})" if self.error else "the end"


def run_pass(loader: TorchLoader[Any], home: Home | None, batches: int, prepare: _Setup = None) -> Pass:
    """Read the first batches through torch's iterators, or through Potluck's with the server of `home`."""
    try:
        return run_isolated(functools.partial(_read, loader, home, batches, prepare), _result_of)
    except DeadlockError as error:
        return Pass(error=("a deadlock", str(error)))


def _result_of(child: IsolatedProcess) -> Pass:
    try:
        while not child.has_message(0.1):
            pass
        return cast(Pass, child.link.recv())
    except (EOFError, ConnectionError):
        return Pass(error=("a crash", f"exit code {child.exit_code()}"))


def _read(
    loader: TorchLoader[Any], home: Home | None, batches: int, prepare: _Setup, link: Connection
) -> None:
    if prepare:
        prepare()
    result = Pass()
    try:
        seed_all(_SEED)
        loader = _configured(loader, home)
        for batch in itertools.islice(loader, batches):
            result.batches.append(list(fields_of(batch)))
    except (Exception, SystemExit) as error:
        result.error = type(error).__name__, str(error).strip().rpartition("\n")[2]
    states = {"torch": torch.get_rng_state(), "random": random.getstate(), "numpy": np.random.get_state()}
    result.generators = [
        Field(f"the global generator of {name}", "", (hash(tuple(fields_of(state))),))
        for name, state in states.items()
    ]
    if isinstance(loader, DataLoader):
        stats = DataLoader.stats(loader)
        result.decoded, result.reused, result.fused = stats.decoded, stats.reused, stats.fused
    link.send(result)


def _configured(loader: TorchLoader[Any], home: Home | None) -> Any:
    """Return a copy of the loader without the options that may change the batches or need a GPU."""
    if home is not None and not adoption.adopt(loader):
        raise TypeError(f"{type(loader).__name__} can't be run through Potluck")
    if isinstance(loader, DataLoader):
        share = "none" if loader.share == "none" and not loader._disabled else "exact"
        for name, value in {**adoption.OPTIONS, "share": share}.items():
            setattr(adoption.proxy_of(loader), name, value)
        runtime = LoaderRuntime(home or Home.from_environment(), pool_memory())
        vars(loader).update(_disabled=home is None, _runtime=runtime)
    setting = Setting(int(loader.num_workers), loader.prefetch_factor)
    return copies.with_setting(loader, setting, pin_memory=False, in_order=True)
