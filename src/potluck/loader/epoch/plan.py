"""What `share` means for one epoch: where its indices come from, and how its samples are seeded."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler, SubsetRandomSampler

from potluck.client.job import Job
from potluck.context.counters import Counters
from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.config.options import checked_on_error
from potluck.loader.epoch import shared_order
from potluck.loader.epoch.numbering import SampleNumbering, length_of
from potluck.loader.epoch.replacements import ReplacementIndices, Replacements
from potluck.loader.epoch.seeding import Seeder, Seeds, index_id
from potluck.loader.state.saved import EpochPosition
from potluck.protocol import messages as m

Work = tuple[Any, Seeds | None, Replacements | None]  # A task's indices, and what goes with them.

_DIGEST_EVERY = 8  # One in so many samples has its digest compared between jobs.


@dataclass
class JobSeed:
    """What a job's per-sample seeds come from. It lasts as long as the loader."""

    job: int  # The base seed that torch's loader would draw for the first epoch.
    epoch: int = -1
    round: m.Round | None = None  # Its last one under `share="all"`.
    resumes_round: bool = False  # Whether the next epoch is the rest of that round.


class Epoch:
    """The source of one epoch's tasks: the sampler's or the shared order, with seeds and replacements."""

    def __init__(
        self,
        config: LoaderConfig,
        share: str,
        samples: SampleNumbering,
        seed: JobSeed,
        base_seed: int,
        rank: int,
        tuned_depth: int | None = None,
    ) -> None:
        self._samples, self._seed = samples, seed
        self.number = seed.epoch
        self._batched = config.batched
        self._batch_size: int | None = getattr(config.batch_sampler, "batch_size", None)
        self.length, self.asked_share, is_stream = samples.length, share, config.is_stream
        self.share = "exact" if is_stream and share != "none" else share
        why = shared_order.why_not_shareable(config.index_sampler, config.batched)
        self.why_own_order = "it is a stream" if is_stream else why
        sampler = shared_order.sampler_of(config.index_sampler)
        is_split = type(sampler) is DistributedSampler
        self._rank: int = sampler.rank if is_split else rank
        ranks = sampler.num_replicas if is_split else 1
        part = len(sampler) / max(samples.length, 1) if type(sampler) is SubsetRandomSampler else 1
        self._weight = min(max(part / ranks, 1e-6), 1.0)
        self._depth = tuned_depth or max(1, config.num_workers * config.prefetch_factor)
        self._shares_order = self.share in ("order", "all")
        self._seeds_samples = self._shares_order or tuned_depth is not None
        self._size = max(samples.size, samples.length)
        if self._seeds_samples and not self._size:
            self._size = length_of(config.dataset) or 0
        restarts = seed.epoch * config.persistent_workers
        self._torch_seeding = base_seed, config.num_workers, self._batch_size, restarts
        self._index_sampler = config.index_sampler
        self._skips = checked_on_error(config.on_error) == "skip" and not is_stream
        self._shared: shared_order.SharedEpoch | None = None
        self._replacements: ReplacementIndices | None = None
        self._taken: NDArray[np.bool_] | None = None
        self.seeder: Seeder | None = None
        self.ids: list[int] = []  # The ids by which the last task's samples were seeded.

    def announcement(self) -> m.EpochBegan:
        seed, last = self._seed, self._seed.round
        seeding = (seed.job, self._rank, seed.epoch) if self._seeds_samples else self._torch_seeding
        batch_size = self._batch_size if type(self._batch_size) is int else 1
        return m.EpochBegan(
            share=self.share,  # type: ignore[arg-type]
            shuffles=self.why_own_order is None,
            length=self._samples.length,
            weight=self._weight,
            in_flight=min(self._depth * max(batch_size, 1), m.MOST_SAMPLES),
            rng_id=xxhash.xxh3_64_hexdigest(repr(seeding).encode()),
            seed=last.seed if last else seed.job,
            round=last.number + (not seed.resumes_round) if last else 0,
        )

    def start(
        self, indices: Iterator[Any], job: Job | None, counters: Counters, position: EpochPosition | None
    ) -> None:
        """Start making tasks, once `job` has announced the epoch. With a `position`, the epoch is resumed."""
        salt: tuple[int, ...] = (self._seed.job, self._rank, self._seed.epoch)
        if self.share == "all":
            salt = self._join_round(job)
        self._seed.resumes_round = False
        if position and position.taken is not None:
            indices = self._without(position.taken, indices)
        if self._seeds_samples:
            self.seeder = Seeder(salt, self._size)
        if self.seeder and position:
            batches = position.anchor if position.taken is None else position.delivered
            self.seeder.resume(batches, position.occurrences)
        counted = position is not None and position.taken is None and position.delivered > 0
        if self._shares_order and self.why_own_order is None and job is not None and not counted:
            self._shared = shared_order.SharedEpoch(indices, self._batch_size, self._samples, job, counters)
            indices = iter(self._shared)
        if self._skips:
            self._replacements = ReplacementIndices(indices, self._index_sampler, self._batched, salt)
        self._indices = self._replacements or indices

    @property
    def is_reordered(self) -> bool:
        return self._shared is not None and self._shared.is_rearranging

    def taken(self) -> NDArray[np.bool_]:
        """Return, for each index, whether it was delivered before the epoch was resumed."""
        return np.zeros(self._samples.length, np.bool_) if self._taken is None else self._taken

    def next_task(self, number: int, instead: Any = None) -> Work:
        """Return the next task's work. `instead` is what the sampler gave here before a resume."""
        indices = next(self._indices)
        if instead is not None:
            indices = instead
        replacements = self._replacements.for_task(number) if self._replacements else None
        if self.seeder is None:
            return indices, None, replacements
        if self._batched and not hasattr(indices, "__len__"):
            indices = list(indices)
        ids = [index_id(index) for index in indices] if self._batched else [index_id(indices)]
        numbers = self._samples.numbers_of_ids(ids) if self._shares_order else None
        # The jobs of a group may reach one sample by different indices.
        self.ids = numbers if numbers and self.share == "all" else ids
        seeds = self.seeder.seeds(self.ids)
        digested = {position: n for position, n in enumerate(numbers or []) if not n % _DIGEST_EVERY}
        return indices, seeds._replace(common=self.share == "all", digested=digested), replacements

    def _join_round(self, job: Job | None) -> tuple[int, int]:
        own, groups = self.announcement(), job.round if job and not self._seed.resumes_round else None
        group = self._seed.round = groups or m.Round(own.seed, own.round)
        return group.seed, group.number

    def _without(self, bits: bytes, indices: Iterator[Any]) -> Iterator[Any]:
        self._taken = np.unpackbits(np.frombuffer(bits, np.uint8)).astype(np.bool_)
        taken, size = self._taken.data, self._batch_size
        items = itertools.chain.from_iterable(indices) if size else indices
        left = [index for index in items if not taken[index]]
        return (left[start : start + size] for start in range(0, len(left), size)) if size else iter(left)
