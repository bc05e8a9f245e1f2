"""What `share` means for one epoch: where its indices come from, and how its samples are seeded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from torch.utils.data import DistributedSampler, IterableDataset, SubsetRandomSampler

from potluck.client.job import Job
from potluck.loader import reorder
from potluck.loader.samples import Samples
from potluck.loader.seeding import Seeder, Seeds, name_of
from potluck.protocol import messages as m
from potluck.steps.tally import Tally

_WITNESS_EVERY = 8  # Of the samples, those whose file the server compares between jobs.


@dataclass
class Seed:
    """What a job's per-sample seeds come from. It lasts as long as the loader."""

    job: int  # The base seed that torch's loader would draw for the first epoch.
    epoch: int = -1
    round: m.Round | None = None  # Its last one under `share="all"`.


class Epoch:
    def __init__(
        self,
        loader: Any,
        share: str,
        samples: Samples,
        seed: Seed,
        base_seed: int,
        rank: int,
        tuned_depth: int | None = None,
    ) -> None:
        self._samples, self._seed = samples, seed
        self.number = seed.epoch
        self._batched: bool = loader._auto_collation
        self._batch_size: int | None = getattr(loader.batch_sampler, "batch_size", None)
        is_stream = isinstance(loader.dataset, IterableDataset)
        self.share = "exact" if is_stream and share != "none" else share
        self.keeps_order = (
            "it is a stream" if is_stream else reorder.objection(loader._index_sampler, self._batched)
        )
        sampler = reorder.sampler_of(loader._index_sampler)
        self._ranks, self._rank = (
            (sampler.num_replicas, sampler.rank) if type(sampler) is DistributedSampler else (1, rank)
        )
        part = len(sampler) / max(samples.length, 1) if type(sampler) is SubsetRandomSampler else 1
        self._weight = min(max(part / self._ranks, 1e-6), 1.0)
        self._ahead = tuned_depth or max(1, loader.num_workers * (loader.prefetch_factor or 0))
        self._shares_order = self.share in ("order", "all")
        self._seeds_samples = self._shares_order or tuned_depth is not None
        self._size = max(samples.size, samples.length) or (_length(loader) if self._seeds_samples else 0)
        self._torch_luck = (
            base_seed,
            loader.num_workers,
            self._batch_size,
            seed.epoch * loader.persistent_workers,
        )
        self._seeder: Seeder | None = None

    def announcement(self) -> m.EpochBegan:
        seed, last = self._seed, self._seed.round
        luck = (seed.job, self._rank, seed.epoch) if self._seeds_samples else self._torch_luck
        batch_size = self._batch_size if type(self._batch_size) is int else 1
        return m.EpochBegan(
            share=self.share,  # type: ignore[arg-type]
            shuffles=self.keeps_order is None,
            length=self._samples.length,
            weight=self._weight,
            in_flight=min(self._ahead * max(batch_size, 1), m.MOST_SAMPLES),
            luck=xxhash.xxh3_64_hexdigest(repr(luck).encode()),
            seed=last.seed if last else seed.job,
            round=last.number + 1 if last else 0,
        )

    def start(self, indices: Iterator[Any], job: Job | None, tally: Tally) -> None:
        """`job` has announced the epoch."""
        self._indices = indices
        if not self._seeds_samples:
            return
        salt: tuple[int, ...] = (self._seed.job, self._rank, self._seed.epoch)
        if self.share == "all":
            own = self.announcement()
            group = self._seed.round = (job and job.round) or m.Round(own.seed, own.round)
            salt = (group.seed, group.number)
        self._seeder = Seeder(salt, self._size)
        if self._shares_order and self.keeps_order is None and job is not None:
            self._indices = iter(reorder.SharedEpoch(indices, self._batch_size, self._samples, job, tally))

    def next_task(self) -> tuple[Any, Seeds | None]:
        indices = next(self._indices)
        if self._seeder is None:
            return indices, None
        if self._batched and not hasattr(indices, "__len__"):
            indices = list(indices)
        names = [name_of(index) for index in indices] if self._batched else [name_of(indices)]
        numbers = self._numbers(names) if self._shares_order else None
        # The jobs of a group may reach one sample by different indices.
        seeds = self._seeder.seeds(numbers if numbers and self.share == "all" else names)
        witnesses = {place: n for place, n in enumerate(numbers or []) if not n % _WITNESS_EVERY}
        return indices, seeds._replace(common=self.share == "all", witnesses=witnesses)

    def _numbers(self, names: list[int]) -> list[int] | None:
        if not names or max(names) >= self._samples.length:
            return None
        numbers = self._samples.numbers(np.array(names, np.int64))
        return None if numbers is None else numbers.tolist()


def _length(loader: Any) -> int:
    try:
        return len(loader.dataset)
    except Exception:  # With a sampler of its own, a dataset needs no working length.
        return 0
