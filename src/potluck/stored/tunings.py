"""Settings that were best before, by machine and by what the dataset costs.

They are only hints, so nothing here raises for a bad file or folder. A reader needs no lock, because the file
is replaced whole.
"""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from potluck.machine.forks import Descriptor
from potluck.machine.notices import say_once
from potluck.machine.timeouts import timeouts

VERSION = 1
MOST_ENTRIES = 256

_LONGEST_FILE = 64 << 20
_MOST_WORKERS = 4096
_NEGLIGIBLE_S = 5e-6
_NEGLIGIBLE_BYTES = 1 << 16
# The factors by which two datasets may differ and still be similar.
_ALIKE_COST, _ALIKE_WAITING, _ALIKE_BYTES = 2.0, 1.4, 2.0
_SAME = 0.5  # A distance under which a new entry replaces an old one.
_SAME_MEMORY = 0.05  # What a machine reports moves a little with its kernel.


@dataclass(frozen=True)
class Machine:
    """The resources by which a machine is recognised."""

    cpus: float
    memory: int
    devices: tuple[str, ...]


@dataclass(frozen=True)
class Traits:
    """The costs by which a dataset is recognised."""

    cpu_s: float  # For each sample.
    wait_s: float  # For each sample, off the CPU.
    batch_bytes: int


@dataclass(frozen=True)
class Setting:
    """A loader's number of workers and prefetch factor."""

    workers: int
    prefetch_factor: int | None  # None without workers.


class _Entry(msgspec.Struct):
    machine: Machine
    traits: Traits
    setting: Setting

    def is_valid(self) -> bool:
        traits, workers, prefetch = self.traits, self.setting.workers, self.setting.prefetch_factor
        amounts = (self.machine.cpus, self.machine.memory, traits.cpu_s, traits.wait_s, traits.batch_bytes)
        return (
            all(0 <= amount < 1 << 63 for amount in amounts)
            and 0 <= workers <= _MOST_WORKERS
            and (workers == 0 if prefetch is None else 1 <= prefetch <= _MOST_WORKERS)
        )

    def distance(self, machine: Machine, traits: Traits) -> float:
        """Return how far this entry is from a dataset on a machine. Up to 1 counts as similar."""
        if not _is_same_machine(self.machine, machine) or not math.isfinite(traits.cpu_s + traits.wait_s):
            return math.inf
        tolerances = (_ALIKE_COST, _ALIKE_WAITING, _ALIKE_BYTES)
        features = zip(_features(self.traits), _features(traits), tolerances, strict=True)
        return max(abs(math.log(ours / theirs, tolerance)) for ours, theirs, tolerance in features)


class _Header(msgspec.Struct):
    version: int


class _File(_Header):
    entries: list[_Entry]  # The newest last.


class StoredResults:
    """The file of the best settings for full speed. One that only keeps a training step fed is not stored."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "tunings.json"

    def recall(self, machine: Machine, traits: Traits) -> Setting | None:
        """Return the setting of the most similar dataset on such a machine, if any is similar."""
        entries: list[_Entry] = []
        with self._warning_on_errors():
            try:
                entries = self._read()
            except ValueError:
                with self._locked():  # A writer may have replaced it since.
                    entries = self._read_or_set_aside()
        nearest = min(reversed(entries), key=lambda entry: entry.distance(machine, traits), default=None)
        return nearest.setting if nearest and nearest.distance(machine, traits) <= 1 else None

    def remember(self, machine: Machine, traits: Traits, setting: Setting) -> None:
        # Plain numbers: `num_workers` may be a subclass of int.
        prefetch = int(setting.prefetch_factor) if setting.workers and setting.prefetch_factor else None
        new = _Entry(machine, traits, Setting(int(setting.workers), prefetch))
        if not new.is_valid():
            return
        with self._warning_on_errors(), self._locked():
            kept = [entry for entry in self._read_or_set_aside() if entry.distance(machine, traits) > _SAME]
            self._write([*kept, new][-MOST_ENTRIES:])

    def _read(self) -> list[_Entry]:
        """Return the file's entries. Raises ValueError if it is damaged, and OSError if it can't be used."""
        try:
            with self.path.open("rb") as file:
                return _parse(file.read(_LONGEST_FILE))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _read_or_set_aside(self) -> list[_Entry]:
        try:
            return self._read()
        except ValueError as error:
            aside = self.path.with_suffix(".damaged")
            self.path.replace(aside)
            say_once(
                str(aside), f"{self.path} is damaged ({error}). It is now {aside}; tuning starts afresh."
            )
            return []

    def _write(self, entries: list[_Entry]) -> None:
        draft = self.path.with_suffix(".new")
        with draft.open("wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(_File(VERSION, entries))) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        flags = os.O_RDWR | os.O_CREAT | os.O_CLOEXEC
        with contextlib.closing(Descriptor(os.open(self.path.with_suffix(".lock"), flags, 0o600))) as lock:
            deadline = time.monotonic() + (wait_s := timeouts.tunings_lock_s)
            while not lock.try_to_lock():
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"another process has held their lock for {wait_s:g} seconds")
                time.sleep(0.005)
            yield

    @contextlib.contextmanager
    def _warning_on_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            say_once(str(self.path), f"carrying on without the stored tunings in {self.path}: {error}.")


def _parse(content: bytes) -> list[_Entry]:
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    try:
        if (version := msgspec.json.decode(text, type=_Header, strict=False).version) > VERSION:
            raise OSError(f"a newer Potluck wrote them, in format {version}")
        entries = msgspec.json.decode(text, type=_File, strict=False).entries
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if version < VERSION or not all(entry.is_valid() for entry in entries):
        raise ValueError("a number in it is out of range")
    return entries


def _is_same_machine(one: Machine, other: Machine) -> bool:
    return (
        math.isclose(one.cpus, other.cpus, abs_tol=0.05)
        and math.isclose(one.memory, other.memory, rel_tol=_SAME_MEMORY)
        and sorted(map(str.split, one.devices)) == sorted(map(str.split, other.devices))
    )


def _features(traits: Traits) -> tuple[float, float, float]:
    """Return a sample's cost, how many workers it takes to keep one CPU busy, and a batch's size."""
    cpu_s = max(0.0, traits.cpu_s) + _NEGLIGIBLE_S
    cost_s = cpu_s + max(0.0, traits.wait_s)
    return cost_s, cost_s / cpu_s, max(0, traits.batch_bytes) + _NEGLIGIBLE_BYTES
