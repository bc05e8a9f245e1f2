"""Which worker makes which batch, and which batch is handed out next. Pure.

Batches go to the workers in turn, as under torch, because each worker has its own random state.
"""

from collections import Counter, deque
from collections.abc import Iterable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Schedule(Generic[Result]):
    """The tasks in flight in one epoch. The caller numbers them; a result of an unknown task is ignored."""

    def __init__(self, workers: Iterable[int], depth: int, in_order: bool, turn: int = 0) -> None:
        self._turns = deque(workers)
        self._turns.rotate(-turn)
        self._depth = depth
        self._in_order = in_order
        self._worker_of: dict[int, int] = {}  # Tasks that have not been handed out, oldest first.
        self._results: dict[int, Result] = {}
        self._load: Counter[int] = Counter()

    @property
    def idle(self) -> bool:
        return not self._worker_of

    @property
    def in_flight(self) -> int:
        return len(self._worker_of)

    @property
    def waiting(self) -> int:
        """How many results have come and not been taken."""
        return len(self._results)

    @property
    def oldest(self) -> int:
        return next(iter(self._worker_of))

    def drop_results(self) -> None:
        self._results.clear()

    def has_turns(self, worker: int) -> bool:
        return worker in self._turns

    def assign(self, task: int) -> int | None:
        """Choose and return a task's worker, or None if every worker's stream has ended."""
        if not self._turns:
            return None
        if not self._in_order:
            most = max(self._depth // len(self._turns), 1 + min(self._load[w] for w in self._turns))
            while self._load[self._turns[0]] >= most:
                self._turns.rotate(-1)
        worker = self._worker_of[task] = self._turns[0]
        self._turns.rotate(-1)
        self._load[worker] += 1
        return worker

    def complete(self, task: int, result: Result) -> None:
        if task in self._worker_of:
            self._results[task] = result

    def end_stream(self, task: int) -> bool:
        """Stop assigning to the worker whose stream ended at this task. Return False for an unknown task."""
        if (worker := self._worker_of.get(task)) is None:
            return False
        self._turns.remove(worker)
        self._worker_of = {t: w for t, w in self._worker_of.items() if w != worker or t < task}
        return True

    def peek(self) -> Result | None:
        """Return the next result, if it has come, and leave it for `take`."""
        return self._results.get(next(iter(self._worker_of if self._in_order else self._results), -1))

    def take(self) -> Result | None:
        task = next(iter(self._worker_of if self._in_order else self._results), None)
        if task is None or task not in self._results:
            return None
        self._load[self._worker_of.pop(task)] -= 1
        return self._results.pop(task)
