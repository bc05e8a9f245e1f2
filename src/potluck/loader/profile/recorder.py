"""A loader's measurements over time, from which its profile is made. It refers to no loader or dataset."""

import contextlib
import os
import shlex
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import Any

from potluck.context.counters import Counters, Note, Site, Timing
from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.epoch.failures import SkippedSamples
from potluck.loader.epoch.lookahead import is_torchs
from potluck.loader.epoch.plan import Epoch
from potluck.loader.epoch.progress import Progress
from potluck.loader.epoch.shared_order import sampler_of
from potluck.loader.profile.costs import FEWEST_STACKS, costs
from potluck.loader.profile.randomness import before_generators
from potluck.machine.cpus import idle_s, usable_cpus
from potluck.machine.memory import available_memory
from potluck.protocol.messages import text
from potluck.protocol.profile import MOST_LISTED, MOST_MOMENTS, Moment, Profile, Skipped, Slow, Stretch

_RECENT_S, _RECENT_MOMENTS = 5.0, 64
_SPACING_S = 0.2
# The kernel counts idle time in hundredths of a second, and is slow to list it for many CPUs.
_CPU_TIMES_S = max(0.2, (os.cpu_count() or 1) / 100)
_ENOUGH_S = 2.0  # Later epochs are judged by themselves once one is over, or they have lasted this long.
_LARGEST = 1 << 60
_COUNTED = ("decoded", "reused", "read_ahead", "reads_queued", "unforeseen")
_MOST_SITES = 512

Counts = defaultdict[str | tuple[str, Site], float]  # By name, and by kind of batch and site.


class ProfileRecorder:
    """Records a loader's totals over time. An epoch's time runs from its start to its latest batch."""

    def __init__(self, counters: Counters, skipped: SkippedSamples) -> None:
        self._counters, self._skipped = counters, skipped
        self._pid = 0
        self._progress: Progress | None = None
        self._facts: dict[str, Any] = {}
        self._sums: Counts = defaultdict(float)
        self._samples, self._waited_s = 0, 0.0  # The loader's totals, as last seen.
        self._reset()

    def _reset(self) -> None:
        self._sums.clear()
        self._origin = self._counts()
        self._later: Counts | None = None  # As the second epoch began.
        self._moments: list[Moment] = []
        self._recent: deque[Moment] = deque(maxlen=_RECENT_MOMENTS)
        self._spacing_s = _SPACING_S
        self._slowest: dict[tuple[str, str], float] = {}
        self._cpu_times: tuple[float, float, float, float] | None = None
        self._counted_until: float | None = None  # None before an epoch's first batch.
        self._epoch_batches = self._workers = 0
        self._drew = False

    def begin_epoch(self, config: LoaderConfig, epoch: Epoch) -> None:
        """Start an epoch's clock. `advance` must have been called for the epoch before."""
        self._began = now = time.monotonic()
        if self._pid != os.getpid():  # A forked rank starts afresh.
            self._reset()
            self._pid, self._first_began = os.getpid(), now
            self._machine: dict[str, Any] = {"cpus": usable_cpus(), "free_memory": max(available_memory(), 0)}
            self._command = text(shlex.join(map(str, getattr(sys, "argv", []))))
            self._before_generators = before_generators(config.dataset)
            self._read_cpus(now)
        if self._sums["epochs"] == 1:
            self._later = self._counts()
        if self._progress and self._progress.finished:
            self._epoch_batches = self._progress.delivered
        self._sums["epochs"] += 1
        self._counted_until = self._progress = None
        self._drew |= epoch.seeder is not None  # Seeding each sample hides whether it draws.
        self._facts = _facts(config, epoch.length, self._epoch_batches)

    def start(self, progress: Progress) -> None:
        """Record that the epoch's workers have been started."""
        self._progress, self._delivered = progress, progress.delivered
        self._add_start(launch_s := time.monotonic() - self._began)
        self._sums["waited_s"] += launch_s

    def add(self, timing: Timing) -> None:
        """Add a timing. A new worker's first batch is summed apart, unless it opens a stream as all do."""
        sums, kind = self._sums, "cold " if timing.cold and not self._facts["is_stream"] else ""
        for name, amount in zip(("timed", "cpu_s", "blocked_s", "queued_s"), timing[:4], strict=True):
            sums[kind + name] += amount
        for site, stacks in timing.sites.items():
            has_room = len(sums) < _MOST_SITES or (kind, site) in sums
            sums[kind, site if has_room else site._replace(where="")] += stacks
        if timing.cold:
            sums["first_batches"] += 1
            sums["first_batch_s"] += timing.cpu_s + timing.blocked_s + timing.queued_s
            self._drew |= timing.drew
        if timing.slowest:
            seconds, sample, file = timing.slowest
            self._slowest[sample, file] = max(seconds, self._slowest.get((sample, file), 0.0))
            if len(self._slowest) > 4 * MOST_LISTED:
                self._slowest = dict(self._ranked())

    def advance(self, at: float, samples: int, waited_s: float, workers: int) -> None:
        """Record the loader's totals as of its latest batch. Call it at once for an epoch's first batch."""
        sums, waited = self._sums, waited_s - self._waited_s
        sums["samples"] += samples - self._samples
        self._samples, self._waited_s, self._workers = samples, waited_s, workers
        if (progress := self._progress) is None or at < self._began:
            return
        sums["waited_s"] += waited
        sums["batches"] += progress.delivered - self._delivered
        self._delivered = progress.delivered
        if self._counted_until is None:
            self._add_start(waited)
        else:
            sums["seconds"] += (seconds := max(at - self._counted_until, 0.0))
            sums["steady_s"] += seconds
            sums["worker_s"] += seconds * workers
        self._counted_until = at
        self._read_cpus(time.monotonic())
        self._note_moment(at)

    def profile(self, chains: Iterable[tuple[Note, ...]], **facts: Any) -> Profile:
        counts, progress = self._counts(), self._progress
        first_epoch, base = 1, self._origin
        if (later := self._later) is not None and _timed(counts) > _timed(later):
            over = counts["epochs"] > 2 or (progress is not None and progress.finished)
            if over or counts["seconds"] - later["seconds"] >= _ENOUGH_S:
                first_epoch, base = 2, later
        for name, count in base.items():
            counts[name] -= count
        sites = _join_first_batches(counts)
        recent, stretch = list(self._recent), self._stretch(first_epoch, counts, sites)
        fixed = frozenset() if self._drew else self._before_generators
        return Profile(
            pid=self._pid,
            command=self._command,
            workers=self._workers,
            delivered=progress.delivered if progress else 0,
            finished=bool(progress and progress.finished),
            stretch=stretch,
            costs=costs(stretch, sites, chains, self._counters.hits, fixed),
            moments=self._moments + [last for last in recent[-1:] if last is not self._moments[-1]],
            recent=(recent[0], recent[-1]) if recent else None,
            slowest=[Slow(seconds, text(sample), text(file)) for (sample, file), seconds in self._ranked()],
            skipped=self._skipped.count,
            skips=[Skipped(text(one.sample), text(one.cause)) for one in self._skipped.listed],
            **self._machine | self._facts | facts,
        )

    def seconds(self, at: float) -> float:
        """Return the time spent within epochs, if the latest batch came `at` that time."""
        return self._sums.get("seconds", 0.0) + max(at - (self._counted_until or at), 0.0)

    @property
    def has_begun(self) -> bool:
        return self._pid == os.getpid()

    def _add_start(self, seconds: float) -> None:
        self._sums["start_s"] += seconds
        self._sums["seconds"] += seconds

    def _counts(self) -> Counts:
        counters, counts = self._counters, self._sums.copy()
        counts.update({name: getattr(counters, name) for name in _COUNTED})
        return counts

    def _stretch(self, first_epoch: int, counts: Counts, sites: Counter[Site]) -> Stretch:
        def mean(name: str, over: str, otherwise: float = 0.0) -> float:
            return max(counts[name], 0.0) / counts[over] if counts[over] > 0 else otherwise

        cpu_s, blocked_s, queued_s = (mean(name, "timed") for name in ("cpu_s", "blocked_s", "queued_s"))
        if sites.total() >= FEWEST_STACKS:  # They also see the waits of batches whose clocks weren't read.
            total_s, on_cpu = cpu_s + blocked_s + queued_s, cpu_s / (cpu_s + queued_s) if queued_s else 1.0
            blocked_s = total_s * (sum(n for site, n in sites.items() if site.wait) / sites.total())
            cpu_s, queued_s = (max(total_s - blocked_s, 0.0) * share for share in (on_cpu, 1 - on_cpu))
        seconds = max(counts["seconds"], 0.0)
        waited_s = min(max(counts["waited_s"], 0.0), seconds)
        return Stretch(
            first_epoch,
            epochs=int(counts["epochs"]),
            batches=int(counts["batches"]),
            samples=int(counts["samples"]),
            seconds=seconds,
            waited_s=waited_s,
            start_s=min(max(counts["start_s"], 0.0), waited_s),
            workers=mean("worker_s", "steady_s", self._workers),
            trainer_cpus=mean("trainer_s", "read_s"),
            idle_cpus=mean("idle_s", "read_s"),
            first_batch_s=mean("first_batch_s", "first_batches"),
            cpu_s=cpu_s,
            blocked_s=blocked_s,
            queued_s=queued_s,
            **{name: int(counts[name]) for name in _COUNTED},
        )

    def _ranked(self) -> list[tuple[tuple[str, str], float]]:
        return sorted(self._slowest.items(), key=lambda item: -item[1])[:MOST_LISTED]

    def _read_cpus(self, now: float) -> None:
        """Measure the CPUs' use. An interval that spans two epochs counts only for its part within them."""
        if (last := self._cpu_times) and now - last[0] < _CPU_TIMES_S:
            return
        sums = self._sums
        self._cpu_times = times = now, sums["seconds"], time.process_time(), idle_s()
        if last and (within_s := min(times[1] - last[1], now - last[0])) > 0:
            weight = (part := within_s / (now - last[0])) * part
            sums["read_s"] += weight * (now - last[0])
            sums["trainer_s"] += weight * (times[2] - last[2])
            sums["idle_s"] += weight * max(times[3] - last[3], 0.0) / _local_ranks()

    def _note_moment(self, at: float) -> None:
        sums, moments, recent = self._sums, self._moments, self._recent
        waited_s, samples, epoch = min(sums["waited_s"], sums["seconds"]), sums["samples"], sums["epochs"]
        elapsed_s = at - self._first_began
        moment = Moment(elapsed_s, sums["seconds"], int(samples), waited_s, self._workers, int(epoch))
        recent.append(moment)
        while len(recent) > 2 and moment.at - recent[1].at >= _RECENT_S:
            recent.popleft()
        if not moments or moment.at - moments[-1].at >= self._spacing_s:
            moments.append(moment)
        if len(moments) > MOST_MOMENTS:
            self._moments, self._spacing_s = moments[::2], 2 * moment.at / MOST_MOMENTS


def _timed(counts: Counts) -> float:
    return counts["timed"] + counts["cold timed"]


def _join_first_batches(counts: Counts) -> Counter[Site]:
    """Add the first batches to the others if they are most of the work. Return the stacks that then count.

    Otherwise, what they cost beyond the others is part of the epoch's start.
    """
    kinds = ("", "cold ") if counts["cold timed"] > counts["timed"] else ("",)
    for name in ("timed", "cpu_s", "blocked_s", "queued_s"):
        counts[name] = sum(counts[kind + name] for kind in kinds)
    sites: Counter[Site] = Counter()
    for key, stacks in counts.items():
        if isinstance(key, tuple) and key[0] in kinds and stacks >= 1:
            sites[key[1]] += round(stacks)
    return sites


def identity_of(config: LoaderConfig, length: int = 0) -> tuple[str, int, int]:
    """Return the dataset's class and length and the batch size, by which a report finds a heat map."""
    if not (length or config.is_stream) and is_torchs(sampler_of(config.index_sampler)):
        with contextlib.suppress(Exception):
            length = len(config.dataset)
    size = max(config.samples_per_batch or 0, 0)
    return text(type(config.dataset).__name__), min(length, _LARGEST), min(size, _LARGEST)


def _facts(config: LoaderConfig, length: int, last_epoch_batches: int) -> dict[str, Any]:
    batches = last_epoch_batches
    if is_torchs(sampler_of(config.index_sampler)):  # Another's `__len__` may be slow, or may draw.
        with contextlib.suppress(Exception):
            batches = len(config.index_sampler)
    return dict(zip(("dataset", "length", "batch_size"), identity_of(config, length), strict=True)) | {
        "is_stream": config.is_stream,
        "is_tuned": config.is_tuned,
        "is_in_order": bool(config.in_order),
        "is_persistent": bool(config.persistent_workers),
        "epoch_batches": min(batches, _LARGEST),
    }


def _local_ranks() -> int:
    """Return the ranks on this machine, which all see the same idle CPUs and would follow the same advice."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(int(ranks), 1) if ranks.isdecimal() else 1
