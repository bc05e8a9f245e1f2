"""The base of the iterators: `__next__`, the start of an epoch, and torch's random draws in torch's order."""

import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe
from torch.utils.data.graph_settings import apply_random_seed

from potluck.client.store import Ticket
from potluck.context.torch_internals import untraced
from potluck.loader.autoscale.autoscaler import Autoscaler
from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.config.options import checked_on_error
from potluck.loader.config.requirements import draw_seed, process_group
from potluck.loader.epoch.progress import Progress, Tasks
from potluck.loader.epoch.sampler_reader import SamplerReader, generators_of
from potluck.loader.fetch.fetcher import FetchOptions
from potluck.loader.runtime import LoaderRuntime
from potluck.loader.state.checkpoints import WorkerCheckpoints
from potluck.loader.state.generators import capture, restore
from potluck.loader.workers.pinning import pins_memory
from potluck.machine.environment import read_ahead_budget


class BaseIterator(Iterator[Any]):
    """What the iterators with and without workers have in common. A subclass gives `_next_batch`.

    An iterator holds no reference to its loader, which may hold one to it, so both go when they're dropped.
    """

    _autoscaler: Autoscaler | None = None

    def __init__(self, config: LoaderConfig, runtime: LoaderRuntime) -> None:
        self._runtime, self._metrics, self._history = runtime, runtime.metrics, runtime.history
        self._dataset, self._num_workers = config.dataset, config.num_workers
        self._index_sampler = config.index_sampler
        ranks = process_group()
        is_pipe = isinstance(self._dataset, IterDataPipe)
        self._pipe_group: Any = dist.new_group(backend="gloo") if ranks and is_pipe else None
        self._pipe_seed: int | None = None
        state = self._state = runtime.history.pending
        self._position = state.place if state else None
        self._checkpoints = WorkerCheckpoints(state.marks if state else {})
        # Catching up disturbs the generators. Afterwards they are as they were when the state was saved.
        self._generators = (
            (state.generators or capture(generators_of(config))) if state and state.place else None
        )
        self._seed_pipe(config)
        self._pin_memory = pins_memory(config)
        # An epoch that is resumed, or a later one of persistent workers, has made its first draws before.
        base_seed = state.base_seed if state and (state.place or config.persistent_workers) else None
        self._has_drawn = base_seed is not None or self._position is not None
        if not config.num_workers:
            self._start_sampler(config)
        elif not self._has_drawn:
            iter(self._index_sampler)  # torch drops its first iterator, which may have drawn.
        self._base_seed = draw_seed(config.generator) if base_seed is None else base_seed
        self._fetch_options = FetchOptions(
            is_stream=config.is_stream,
            batched=config.batched,
            collate_fn=config.collate_fn,
            drop_last=config.drop_last,
            ranks=ranks or (1, 0),
            skips=checked_on_error(config.on_error) == "skip",
            read_ahead=read_ahead_budget(),
        )

    def __len__(self) -> int:
        return len(self._index_sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} cannot be pickled")

    @untraced
    def __next__(self) -> Any:
        began = time.monotonic()
        if self._history.progress is not self._progress and not self._finished:
            self._history.follow(self, self._progress)
        try:
            batch, samples = (
                self._profiled() if torch._C._autograd._profiler_enabled() else self._next_batch()
            )
        except BaseException:
            self._metrics.count_wait(began)
            raise
        if self._metrics.count_batch(samples, began):
            self._runtime.session.report()
        self._num_yielded += 1
        if self._fetch_options.is_stream and self._stated_length is not None:
            self._warn_if_too_long(self._stated_length)
        return batch

    def _next_batch(self) -> tuple[Any, int]:
        """Return the batch, and how many samples are in it."""
        raise NotImplementedError

    def _profiled(self) -> tuple[Any, int]:
        """Run `_next_batch` under the label that profilers look for, which costs too much to always set."""
        with torch.autograd.profiler.record_function("enumerate(DataLoader)#potluck.__next__"):
            return self._next_batch()

    def _start_sampler(self, config: LoaderConfig) -> None:
        self._sampler_iter = SamplerReader(config, self._state, self._history.samplers)
        self._stated_length = config.stated_length
        self._num_yielded = 0
        self._finished = False

    def _begin_epoch(self, config: LoaderConfig) -> Ticket | None:
        self._epoch, ticket = self._runtime.begin_epoch(
            config, self._base_seed, self._fetch_options.ranks[1], self._autoscaler
        )
        return ticket

    def _start_tasks(
        self, config: LoaderConfig, indices: Iterator[Any], on_skip: Callable[[], None] = lambda: None
    ) -> None:
        """Start making tasks from the indices, after skipping those that a loaded state has delivered."""
        position = self._position
        self._epoch.start(indices, self._runtime.session.job, self._metrics.counters, position)
        log = self._sampler_iter.log
        self._progress = Progress(self._epoch, log, self._base_seed, self._pipe_seed, self._checkpoints)
        self._tasks = Tasks(self._epoch, self._progress, self._fetch_options.is_stream)
        if position:
            self._tasks.catch_up(position, on_skip)
            self._num_yielded = self._progress.delivered
        self._sampler_iter.has_caught_up = True
        if self._generators:
            restore(self._generators, generators_of(config))
        self._history.follow(self, self._progress)
        self._history.finish_resuming()
        self._metrics.follow(self._progress, self._num_yielded * (config.batch_size or 1))
        self._state = self._position = self._generators = None

    def _finish_epoch(self) -> None:
        if not self._finished:
            self._finished = self._progress.finished = True
            self._metrics.finish_epoch()
            self._runtime.session.finish_epoch()

    def _seed_pipe(self, config: LoaderConfig) -> None:
        """Seed a data pipe, so that it shuffles alike in every worker of every rank."""
        if isinstance(self._dataset, IterDataPipe):
            seed = torch.tensor(draw_seed(config.generator))
            if self._pipe_group is not None:
                dist.broadcast(seed, src=0, group=self._pipe_group)
            saved = self._position.pipe_seed if self._position else None
            self._pipe_seed = int(seed) if saved is None else saved
            apply_random_seed(self._dataset, torch.Generator().manual_seed(self._pipe_seed))

    def _warn_if_too_long(self, length: int) -> None:
        if self._num_yielded > length:
            # Scripts filter this warning by its first words, which are therefore torch's.
            warnings.warn(
                f"Length of IterableDataset {self._dataset} was reported to be {length}, but "
                f"{self._num_yielded} have been fetched. Each worker must yield only its own part.",
                stacklevel=3,
            )
