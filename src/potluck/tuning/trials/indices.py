"""A trial's indices: the loader's own, from a given position and without end."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

_MOST_REPLAYED = 10_000


class TrialIndices:
    """A stand-in for the sampler or batch sampler. With `cycle`, it repeats that many first batches."""

    def __init__(self, sampler: Any, batched: bool, skip: int, cycle: int | None, status: Any) -> None:
        self._sampler, self._batched, self._status = sampler, batched, status
        self._sizes: deque[int] = deque()
        tasks = _without_end(sampler)
        if cycle:
            tasks, skip = itertools.cycle(itertools.islice(tasks, cycle)), skip % cycle
        self._tasks = itertools.islice(tasks, skip, None)
        self._ahead = list(itertools.islice(self._tasks, 1))  # Skipping is no part of the start-up.
        self.is_empty = not self._ahead

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        task = self._ahead.pop() if self._ahead else next(self._tasks)
        if self._batched and not hasattr(task, "__len__"):
            task = list(task)
        self._sizes.append(len(task) if self._batched else 1)
        self._status.issued += 1
        return task

    def samples_in_next_batch(self) -> int:
        return self._sizes.popleft() if self._sizes else 1


def _without_end(sampler: Any) -> Iterator[Any]:
    if iter(sampler) is sampler:  # It has only one epoch in it.
        first = list(itertools.islice(sampler, _MOST_REPLAYED))
        yield from itertools.chain(first, sampler, itertools.cycle(first))
        return
    while True:
        empty = True
        for task in sampler:
            empty = False
            yield task
        if empty:
            return
