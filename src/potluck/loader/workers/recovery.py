"""Going on after a worker has died or got stuck, with the batches that it would have made.

The replacement gets the mark from before its predecessor's last batch, makes that batch again to be compared,
gets the latest mark, and then the tasks that were not answered.
"""

import multiprocessing.util
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from potluck.context.counters import Counters
from potluck.loader.state.checkpoints import WorkerCheckpoint
from potluck.loader.workers.deaths import AbandonedBatch, WorkerDeath, doing
from potluck.loader.workers.group import WorkerGroup
from potluck.loader.workers.messages import Restore, Task, TaskResult, WorkerConfig
from potluck.loader.workers.status import STARTING, TAKING, Position
from potluck.machine.notices import say_once

# Deaths in a row with no answer in between and no sample to blame: in one way while starting, and in all.
_MOST_FALSE_STARTS, _MOST_FRUITLESS = 3, 8
_STUCK = "stuck"


class _Proof(NamedTuple):
    task: Task
    before: WorkerCheckpoint | None
    fingerprint: int


@dataclass
class _Seat:
    """Passes from a worker to its replacement."""

    proof: _Proof | None = None
    unchecked: _Proof | None = None  # Its predecessor's. A task from the board may be answered first.
    is_stuck: bool = False  # It has been killed for that.
    fruitless: tuple[tuple[int, str], ...] = ()  # Where and how those before it have died.


class Recovery:
    """For the iterator's own thread, so that no other ever starts a process."""

    def __init__(
        self,
        group: WorkerGroup,
        brief: WorkerConfig,
        on_replaced: Callable[[WorkerDeath], None],
        timeout_s: float,
    ) -> None:
        self._group, self.worker_config, self._on_replaced = group, brief, on_replaced
        self._timed_out = f"DataLoader timed out after {timeout_s} seconds"
        self._seats: defaultdict[int, _Seat] = defaultdict(_Seat)
        self._strikes: dict[int, set[tuple[int, str]]] = {}  # By task: where a worker has died, and how.
        self._fatal: str | None = None
        self.pending: dict[int, tuple[int | None, Task]] = {}  # With its worker, or None for the board.

    def check(self) -> None:
        """A loss that could not be mended fails every later call alike."""
        if self._fatal:
            raise RuntimeError(self._fatal)

    def accept(self, outcome: TaskResult, before: WorkerCheckpoint | None) -> bool:
        """False for an answer that has been had before, or that is no longer wanted."""
        seat = self._seats[outcome.worker]
        self._strikes.pop(outcome.number, None)
        if (proof := seat.unchecked) and outcome.number == proof.task.number:
            seat.unchecked, seat.fruitless = None, ()
            if outcome.fingerprint != proof.fingerprint:
                _warn_of_difference()
            return False
        if (owed := self.pending.pop(outcome.number, None)) is None:
            return self.worker_config.fetch_options.is_stream
        seat.fruitless = ()
        if outcome.fingerprint is not None:
            seat.proof = _Proof(owed[1], before, outcome.fingerprint)
        return True

    def start_epoch(self) -> None:
        """A persistent worker may never get a task, and its deaths must not add up over a whole run."""
        for seat in self._seats.values():
            seat.fruitless = ()

    def forget(self, key: int) -> None:
        self._seats.pop(key, None)

    def recover(self, key: int, mark: WorkerCheckpoint | None) -> TaskResult | None:
        """For a lost worker and its latest mark. Returns what stands for its batch, if that is given up."""
        self._fatal = "A DataLoader worker exited unexpectedly, and its replacement was interrupted."
        death, seat = self._group.reap(key), self._seats.pop(key, _Seat())
        try:
            given_up = self._judge(key, death, seat)
            refusal = self._refusal() or self._replace(key, death, seat, mark)
        except Exception as error:  # Out of memory or processes, say.
            self._fatal = death.report(f"No other could be started ({type(error).__name__}: {error}).")
            raise RuntimeError(self._fatal) from error
        self._fatal = refusal and death.report(refusal)
        self.check()
        return given_up

    def requeue_all(self) -> None:
        """Put every pending task on the task queue again. A second reply to a task is dropped."""
        self._group.repost(Position(-1, TAKING), [task for _, task in self.pending.values()])

    def time_out(self, earlier: dict[int, Position]) -> None:
        """Ends the workers that are still where they were `earlier`.

        It raises, unless each of their batches is now given up, and so will raise in its turn.
        """
        busy = {key: spot for key, spot in self._group.positions().items() if spot.is_in_task}
        if self.worker_config.fetch_options.is_stream:
            raise RuntimeError(self._timed_out)
        stuck = {key: spot for key, spot in busy.items() if earlier.get(key) == spot}
        for key in stuck:
            self._seats[key].is_stuck = True
            self._group.kill(key)
        if new := [self._doing(key, spot) for key, spot in stuck.items() if not self._is_again(spot, _STUCK)]:
            raise RuntimeError(
                f"{self._timed_out}, while {' and '.join(new)}. The worker is replaced, and another next() "
                "tries once more. If the sample is only slow, raise timeout."
            )
        if not stuck:
            slow = " and ".join(self._doing(key, spot) for key, spot in busy.items())
            raise RuntimeError(self._timed_out + (slow and f", while {slow}."))

    def _is_again(self, spot: Position, cause: str) -> bool:
        return (spot.place, cause) in self._strikes.get(spot.task, ())

    def _doing(self, key: int, spot: Position) -> str:
        proof = self._seats[key].unchecked
        task = proof.task if proof and proof.task.number == spot.task else None
        _, task = self.pending.get(spot.task, (None, task))
        return doing(task.indices if task else None, spot.place, self.worker_config.fetch_options)

    def _judge(self, key: int, death: WorkerDeath, seat: _Seat) -> TaskResult | None:
        spot, cause = death.spot, _STUCK if seat.is_stuck else death.cause
        if not spot.is_in_task:
            seat.fruitless += ((spot.place, cause),)
        elif not self._is_again(spot, cause):
            self._strikes.setdefault(spot.task, set()).add((spot.place, cause))
        elif owed := self.pending.pop(spot.task, None):
            what = doing(owed[1].indices, spot.place, self.worker_config.fetch_options)
            message = (
                f"{self._timed_out}, for the second time while {what}. That batch is given up."
                if seat.is_stuck
                else death.report(f"Workers have died twice while {what}, so that batch is given up.")
            )
            return TaskResult(spot.task, Counters(), error=AbandonedBatch(message), worker=key)
        elif seat.unchecked:
            seat.proof = None
            say_once(
                "unchecked",
                "two replacements have died while making a dead worker's last batch again, so it is not "
                "known whether this run is still bit for bit. It goes on without that check.",
            )
        return None

    def _refusal(self) -> str | None:
        if self.worker_config.fetch_options.is_stream:
            return "It can't be replaced, because its place in the IterableDataset is lost with it."
        if multiprocessing.util.is_exiting():
            return "It is not replaced, because Python is exiting."
        return None

    def _replace(
        self, key: int, death: WorkerDeath, seat: _Seat, mark: WorkerCheckpoint | None
    ) -> str | None:
        """Returns why not, if the loader can't go on."""
        self._group.repost(death.spot, [task for worker, task in self.pending.values() if worker is None])
        starting = death.spot.place == STARTING
        false_starts, count = seat.fruitless.count((STARTING, death.cause)), len(seat.fruitless)
        if false_starts >= _MOST_FALSE_STARTS or count >= _MOST_FRUITLESS:
            when = "while starting; look at worker_init_fn" if starting else "without making a batch"
            spared = self._group.do_without(f"one ended with {death.cause}")
            return None if spared else f"{count} in a row have died {when}."
        if (
            heir := self._group.replace(key, self.worker_config, is_needed=not starting or bool(seat.proof))
        ) is None:
            return None
        self._seats[heir] = _Seat(seat.proof, seat.proof, fruitless=seat.fruitless)
        if proof := seat.proof:
            self._group.send(heir, Restore(proof.before))
            self._group.send(heir, proof.task)
        self._group.send(heir, Restore(mark))
        for task in [task for worker, task in self.pending.values() if worker == key]:
            self._group.send(heir, task)
        if death.pid is None:
            return None
        self._on_replaced(death)
        if not seat.is_stuck:
            say_once(
                f"replaced {death.cause}",
                f"a worker (pid {death.pid}) has died ({death.cause}). Another makes its batches again. "
                "loader.stats().workers_replaced counts further ones.",
            )
        return None


def _warn_of_difference() -> None:
    say_once(
        "not identical",
        "a dead worker's last batch came out differently when its replacement made it again, so this run is "
        "no longer bit for bit what it would have been. It goes on with the same indices. The usual causes "
        "are a transform with its own generator, state that the worker had built up, and a dataset that has "
        "changed since the workers started.",
    )
