"""Replacing a worker that has died or got stuck, so that the batches are those that it would have made.

`Recovery.recover` has the steps:
1. Reap the worker, and blame its sample. One that kills `_MOST_TRIES` times in one way loses its batch.
2. Decide whether to go on: not for a stream, nor after too many deaths in a row without a batch.
3. Start a replacement, from the fork server if there is one, since that holds the original dataset.
4. Have it make the dead worker's last batch again, from the checkpoint before that batch, to compare the two.
5. Give it the latest checkpoint and the dead worker's pending tasks. Those of "auto" go to the task queue.
"""

import multiprocessing.util
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from potluck.loader.state.checkpoints import WorkerCheckpoint
from potluck.loader.workers.auto_group import AutoWorkerGroup
from potluck.loader.workers.deaths import AbandonedBatch, WorkerDeath, describe_task
from potluck.loader.workers.group import WorkerGroup
from potluck.loader.workers.messages import QueuedTask, Restore, Task, TaskResult, WorkerConfig
from potluck.loader.workers.status import STARTING, TAKING, Position
from potluck.machine.fault_points import reach
from potluck.machine.notices import say_once

# Deaths in a row with no batch in between and no sample to blame: in one way while starting, and in all.
_MOST_FAILED_STARTS, _MOST_IDLE_DEATHS = 3, 8
_MOST_TRIES = 2  # Of a sample that kills or blocks its worker.
_STUCK = "stuck"
_NOT_IDENTICAL = (
    "a dead worker's last batch came out differently when its replacement made it again, so this run is "
    "no longer bit for bit what it would have been. It goes on with the same indices. The usual causes "
    "are a transform with its own generator, state that the worker had built up, and a dataset that has "
    "changed since the workers started."
)


class _LastBatch(NamedTuple):
    task: Task
    checkpoint: WorkerCheckpoint | None  # From before the task.
    fingerprint: int


@dataclass
class _History:
    """What is known of a worker and of those that it has replaced."""

    last: _LastBatch | None = None
    to_check: _LastBatch | None = None  # Its predecessor's last. It may reply to a queued task first.
    idle_deaths: tuple[tuple[int, str], ...] = ()  # The place and the cause of each, since the last batch.
    is_stuck: bool = False  # It has been killed for a timeout.


class Recovery:
    """Tracks an iterator's pending tasks, and replaces its dead workers.

    Only the iterator's own thread may use it, so that no other thread ever starts a process.
    """

    def __init__(
        self,
        group: WorkerGroup,
        config: WorkerConfig,
        on_replaced: Callable[[WorkerDeath], None],
        timeout_s: float,
    ) -> None:
        self._group, self.worker_config, self._on_replaced = group, config, on_replaced
        self._options = config.fetch_options
        self._timed_out = f"DataLoader timed out after {timeout_s} seconds"
        self._histories: defaultdict[int, _History] = defaultdict(_History)
        self._deaths: dict[int, list[tuple[int, str]]] = {}  # By task: the place and the cause of each.
        self._fatal: str | None = None
        self.pending: dict[int, tuple[int | None, Task]] = {}  # With its worker, or None for the task queue.

    def check(self) -> None:
        """Raise if a dead worker could not be replaced. That fails every later call alike."""
        if self._fatal:
            raise RuntimeError(self._fatal)

    def accept(self, result: TaskResult, before: WorkerCheckpoint | None) -> bool:
        """Record a reply and its worker's checkpoint from before it. Return whether the reply is wanted."""
        history = self._histories[result.worker]
        self._deaths.pop(result.number, None)
        if (repeated := history.to_check) and result.number == repeated.task.number:
            history.to_check, history.idle_deaths = None, ()
            if result.fingerprint != repeated.fingerprint:
                say_once("not identical", _NOT_IDENTICAL)
            return False
        if (pending := self.pending.pop(result.number, None)) is None:  # A duplicate, or no longer wanted.
            return self._options.is_stream
        history.idle_deaths = ()
        if result.fingerprint is not None:
            history.last = _LastBatch(pending[1], before, result.fingerprint)
        return True

    def start_epoch(self) -> None:
        """Reset the counts of deaths, or they would add up for a persistent worker that gets no task."""
        for history in self._histories.values():
            history.idle_deaths = ()

    def forget(self, serial: int) -> None:
        self._histories.pop(serial, None)

    def recover(self, serial: int, checkpoint: WorkerCheckpoint | None) -> TaskResult | None:
        """Replace a dead worker, given its latest checkpoint. Return an error if its batch is given up."""
        self._fatal = "A DataLoader worker exited unexpectedly, and its replacement was interrupted."
        reach("recovering")
        death, history = self._group.reap(serial), self._histories.pop(serial, _History())
        try:
            given_up = self._blame(serial, death, history)
            refusal = self._replace(serial, death, history, checkpoint)
        except Exception as error:  # Out of memory or processes, say.
            self._fatal = death.report(f"No other could be started ({type(error).__name__}: {error}).")
            raise RuntimeError(self._fatal) from error
        self._fatal = refusal and death.report(refusal)
        self.check()
        return given_up

    def requeue(self, only: int | None = None) -> None:
        """Put one pending task, or all, on the task queue again. `accept` drops any second reply."""
        if isinstance(group := self._group, AutoWorkerGroup):
            if only is None:
                group.queue.clear()
            for _, task in self.pending.values():
                if only in (None, task.number):
                    group.queue.enqueue(QueuedTask(task, *group.epoch))

    def time_out(self, earlier: dict[int, Position]) -> None:
        """Kill the workers that are still at their `earlier` positions, and raise torch's timeout error.

        It returns instead if each of their batches is now given up, and so will raise in its turn.
        """
        if self._options.is_stream:
            raise RuntimeError(self._timed_out)
        busy = {serial: at for serial, at in self._group.positions().items() if at.is_in_task}
        stuck = {serial: at for serial, at in busy.items() if earlier.get(serial) == at}
        for serial in stuck:
            self._histories[serial].is_stuck = True
            self._group.kill(serial)
        if new := [self._describe(n, at) for n, at in stuck.items() if not self._is_last_try(at, _STUCK)]:
            raise RuntimeError(
                f"{self._timed_out}, while {' and '.join(new)}. The worker is replaced, and another next() "
                "tries once more. If the sample is only slow, raise timeout."
            )
        if not stuck:
            slow = " and ".join(self._describe(serial, at) for serial, at in busy.items())
            raise RuntimeError(self._timed_out + (slow and f", while {slow}."))

    def _is_last_try(self, position: Position, cause: str) -> bool:
        return self._deaths.get(position.task, []).count((position.place, cause)) + 1 >= _MOST_TRIES

    def _describe(self, serial: int, position: Position) -> str:
        repeated = self._histories[serial].to_check
        task = repeated.task if repeated and repeated.task.number == position.task else None
        _, task = self.pending.get(position.task, (None, task))
        return describe_task(task.indices if task else None, position.place, self._options)

    def _blame(self, serial: int, death: WorkerDeath, history: _History) -> TaskResult | None:
        """Count a death against its sample. At its last try, return the error that stands for the batch."""
        position, cause = death.position, _STUCK if history.is_stuck else death.cause
        if not position.is_in_task:
            history.idle_deaths += ((position.place, cause),)
        elif not self._is_last_try(position, cause):
            self._deaths.setdefault(position.task, []).append((position.place, cause))
        elif pending := self.pending.pop(position.task, None):
            what = describe_task(pending[1].indices, position.place, self._options)
            message = (
                f"{self._timed_out}, for the second time while {what}. That batch is given up."
                if history.is_stuck
                else death.report(f"Workers have died twice while {what}, so that batch is given up.")
            )
            return TaskResult(position.task, serial, error=AbandonedBatch(message))
        elif history.to_check:
            history.last = None
            say_once(
                "unchecked",
                "two replacements have died while making a dead worker's last batch again, so it is not "
                "known whether this run is still bit for bit. It goes on without that check.",
            )
        return None

    def _replace(
        self, serial: int, death: WorkerDeath, history: _History, checkpoint: WorkerCheckpoint | None
    ) -> str | None:
        """Take steps 2 to 5. If the loader can't go on, return the reason."""
        group, was_starting = self._group, death.position.place == STARTING
        if self._options.is_stream:
            return "It can't be replaced, because its place in the IterableDataset is lost with it."
        if multiprocessing.util.is_exiting():
            return "It is not replaced, because Python is exiting."
        self.requeue(None if death.position.place == TAKING else death.position.task)
        failed_starts, count = history.idle_deaths.count((STARTING, death.cause)), len(history.idle_deaths)
        if failed_starts >= _MOST_FAILED_STARTS or count >= _MOST_IDLE_DEATHS:
            if isinstance(group, AutoWorkerGroup) and group.numbers:  # The others can make its batches.
                group.stop_growing(f"one ended with {death.cause}")
                return None
            when = "while starting; look at worker_init_fn" if was_starting else "without making a batch"
            return f"{count} in a row have died {when}."
        new = self._start_replacement(serial, has_worked=not was_starting or bool(history.last))
        if new is None:
            return None
        reach("replacement started", group, new)
        self._histories[new] = _History(history.last, history.last, history.idle_deaths)
        if last := history.last:
            group.send(new, Restore(last.checkpoint))
            group.send(new, last.task)
        group.send(new, Restore(checkpoint))
        for task in [task for worker, task in self.pending.values() if worker == serial]:
            group.send(new, task)
        if death.pid is None:
            return None
        self._on_replaced(death)
        if not history.is_stuck:
            say_once(
                f"replaced {death.cause}",
                f"a worker (pid {death.pid}) has died ({death.cause}). Another makes its batches again. "
                "loader.stats().workers_replaced counts further ones.",
            )
        return None

    def _start_replacement(self, serial: int, has_worked: bool) -> int | None:
        """Start a worker in place of a dead one. Return its serial, or None if "auto" does without."""
        if not isinstance(group := self._group, AutoWorkerGroup):
            group.start(serial, self.worker_config)
            return serial
        # The trainer's dataset may differ by now, too great a risk for a worker that had only been added.
        if (new := group.add()) is None and (has_worked or not group.fork_server or not group.numbers):
            return group.start_directly(self.worker_config)
        return new
