"""Jobs without images or processes, which drive the real server logic and a real pool with real messages.

All that a job has to decode for one batch goes into the pool as one value, so that millions of samples are
cheap. Time is simulated, and only what the server does is timed.
"""

import contextlib
import heapq
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from potluck.machine.forks import Descriptor
from potluck.pool.client import PoolClient
from potluck.pool.layout import segment_size
from potluck.protocol import messages as m
from potluck.protocol.chains import DECODE, Step
from potluck.server.state import Peer, ServerState

_AHEAD = 4  # Batches between being chosen and being loaded: two workers with two each.
_RATE = 2000  # Samples a second, at a speed of 1.
_SURVEY_S = 0.5
_PART = m.MAX_FRAME // 2 // 4
_CHAIN = (
    Step(DECODE, "decode", "fixed", 1500, 600_000),
    Step(b"crop", "RandomResizedCrop", "random", 200, 150_000),
    Step(b"flip", "RandomHorizontalFlip", "random", 5, 150_000),
    Step(b"tensor", "ToTensor", "cheap", 20, 600_000),
    Step(b"normal", "Normalize", "cheap", 20, 600_000),
)

# When each job starts, in epochs at a speed of 1, and its speed.
Paces = Sequence[tuple[float, float]]
PACES: dict[str, Paces] = {
    "alone": [(0, 1)],
    "three together": [(0, 1)] * 3,
    "late joiners": [(0, 1), (1 / 3, 1), (2 / 3, 1)],
    "speeds of 1, 1/2 and 1/4": [(0, 1), (0, 1 / 2), (0, 1 / 4)],
    "both": [(0, 1), (1 / 3, 1 / 2), (2 / 3, 1 / 4)],
}


@dataclass
class Outcome:
    samples: list[int]  # Loaded by each job.
    epochs: list[list[NDArray[np.int32]]]  # Each job's finished ones, if they are kept.
    decoded: int = 0
    batch_s: list[float] = field(default_factory=list)  # The server's time for all that a batch causes.
    begin_s: list[float] = field(default_factory=list)  # And for starting an epoch.


class Simulation:
    """The pool has room for about `pooled` of the dataset's `size` samples."""

    def __init__(self, size: int, pooled: int, batch_size: int, keeps_epochs: bool = True) -> None:
        self._size, self._batch_size, self._keeps_epochs = size, batch_size, keeps_epochs
        self._sample_bytes = max(256, (4 << 20) // pooled)
        self._memory = pooled * self._sample_bytes
        self._state = ServerState(self._memory, "")
        self._value_of = np.zeros(size, np.int32)  # The number of the last value that held each sample.
        self._values = 0
        self._now = self._server_s = 0.0

    def run(self, paces: Paces, epochs: float, seed: int = 0) -> Outcome:
        """Until the first job has had this many epochs. For one use."""
        self._outcome = outcome = Outcome([0] * len(paces), [[] for _ in paces])
        with contextlib.ExitStack() as self._stack:
            self._stack.callback(self._state.allocator.pool.close)
            jobs = [self._job(number, np.random.default_rng([seed, number])) for number in range(len(paces))]
            due = sorted((start * self._size / _RATE, number) for number, (start, _) in enumerate(paces))
            while outcome.samples[0] < epochs * self._size:
                self._now, number = due[0]
                next(jobs[number])
                heapq.heapreplace(due, (self._now + self._batch_size / _RATE / paces[number][1], number))
        return outcome

    def _job(self, number: int, chance: np.random.Generator) -> Iterator[None]:
        """Yields after each batch."""
        name, hint, loader, worker = f"job {number}", f"{self._size}:", Peer(), Peer()
        self._send(loader, m.Join(name, hint, number, "train.py", self._memory, ""))
        self._send(worker, m.Attach(name, hint))
        client = PoolClient(Descriptor(os.dup(self._state.allocator.pool.fd)))
        self._stack.callback(client.leave)
        survey_at = 0.0
        while True:
            self._begin_epoch(loader, name, chance)
            had = []
            for batch in self._batches(loader):
                self._load(batch, worker, client)
                if self._now >= survey_at:
                    survey_at = self._now + _SURVEY_S
                    self._send(worker, m.ChainProfiles([_CHAIN], wants_reply=False))
                    self._send(loader, m.Report(samples=len(batch)))
                self._outcome.samples[number] += len(batch)
                self._outcome.batch_s.append(self._take_time())
                if self._keeps_epochs:
                    had.append(batch)
                    if not self._outcome.samples[number] % self._size:
                        self._outcome.epochs[number].append(np.concatenate(had))
                yield
            self._send(loader, m.EpochFinished())

    def _begin_epoch(self, loader: Peer, name: str, chance: np.random.Generator) -> None:
        order = np.arange(self._size, dtype=np.int32)
        chance.shuffle(order)
        self._send(loader, m.EpochBegan("order", True, self._size, 1.0, _AHEAD * self._batch_size, name))
        for start in range(0, self._size, _PART):
            part = order[start : start + _PART].tobytes()
            self._send(loader, m.OrderPart(self._size, part, start + _PART >= self._size))
        self._outcome.begin_s.append(self._take_time())

    def _batches(self, loader: Peer) -> Iterator[NDArray[np.int32]]:
        queue: deque[NDArray[np.int32]] = deque()
        for _ in range(0, self._size, self._batch_size):
            queue.append(np.frombuffer(self._send(loader, m.AskSamples(self._batch_size)).samples, np.int32))
            if len(queue) > _AHEAD:
                yield queue.popleft()
        yield from queue

    def _load(self, batch: NDArray[np.int32], worker: Peer, client: PoolClient) -> None:
        values, places = np.unique(self._value_of[batch], return_inverse=True)
        missing = batch[np.array([not _is_pooled(client, value) for value in values.tolist()])[places]]
        reused = len(batch) - len(missing)
        self._outcome.decoded += len(missing)
        self._send(worker, m.Report(0, len(missing), reused, {DECODE: reused}))
        size = len(missing) * self._sample_bytes
        if size and not client.has_room(size):
            client.release_segment()
            if isinstance(reply := self._send(worker, m.AskSegment(segment_size(size))), m.SegmentLease):
                client.accept(reply.start, reply.end, reply.generation)
        if size and client.has_room(size):
            self._value_of[missing] = self._values = self._values + 1
            client.publish(_key(self._values), bytes(size))

    def _send(self, peer: Peer, request: m.Request) -> m.Reply | None:
        payload, began = m.encode(request), time.thread_time()
        reply = self._state.handle(peer, m.decode_request(payload), self._now)
        for _, message in [*self._state.take_notifications(), (peer, reply)]:
            m.encode(message)
        self._server_s += time.thread_time() - began
        return reply

    def _take_time(self) -> float:
        seconds, self._server_s = self._server_s, 0.0
        return seconds


def rank_correlation(first: NDArray[np.int32], second: NDArray[np.int32]) -> float:
    """Of each sample's places in two epochs: 0 for fresh shuffles, and 1 for the same order."""
    return float(np.corrcoef(np.argsort(first), np.argsort(second))[0, 1])


def _key(value: int) -> bytes:
    return value.to_bytes(16, "little")


def _is_pooled(client: PoolClient, value: int) -> bool:
    if found := client.find(_key(value)):
        found.release()
    return found is not None
