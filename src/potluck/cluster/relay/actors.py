"""Remote workers as Ray runs them, and as the relay keeps track of them."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from potluck.machine.timeouts import timeouts


class RemoteResult(NamedTuple):
    """What an actor returns for a task."""

    data: Any  # An array, which Ray hands over without a copy; or None.
    samples: int
    busy_s: float
    problem: str | None


class RayWorker:
    """The class that Ray runs. It imports `RemoteWorker`, and so torch, only on the node."""

    def __init__(self) -> None:
        from potluck.cluster.remote_worker import RemoteWorker

        self._worker = RemoteWorker()

    def load(self, bundle: bytes, serial: int) -> str | None:
        return self._worker.load(bundle, serial)

    def make(self, task: bytes, positions: Sequence[int], size: int, epoch: int, serial: int) -> RemoteResult:
        packed, *rest = self._worker.make(task, positions, size, epoch, serial)
        return RemoteResult(packed and np.frombuffer(packed, np.uint8), *rest)  # type: ignore[arg-type]


def _probe(bundle: bytes, task: bytes) -> tuple[str | None, str | None]:
    from potluck.cluster.remote_worker import RemoteWorker

    return RemoteWorker().probe(bundle, task)


_worker: Any = ray.remote(RayWorker)
_prober: Any = ray.remote(_probe)


def _on(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


async def probe(node: str, bundle: Any, task: bytes) -> tuple[str | None, str | None]:
    """Try a task on a node. The call asks for no CPU, so a node that is full replies too."""
    try:
        call = _prober.options(num_cpus=0, max_retries=0, scheduling_strategy=_on(node)).remote(bundle, task)
        reason, file = await asyncio.wait_for(call, timeouts.node_probe_s)
    except ray.exceptions.RayError as error:
        return failure(error), None
    except asyncio.TimeoutError:
        return f"it has not made the first batch in {timeouts.node_probe_s:.0f} seconds", None
    return reason, file


def failure(error: BaseException) -> str:
    """Return why a call failed, from the last line of the remote traceback in Ray's message."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    causes = [line for line in lines if line.partition(":")[0].endswith("Error")]
    return f"Potluck can't run there ({(causes or lines or [type(error).__name__])[-1][:300]})"


class Actor:
    """The relay's handle on one remote worker."""

    def __init__(self, node: str, name: str) -> None:
        self.node = node
        self._handle = _worker.options(name=name, num_cpus=1, scheduling_strategy=_on(node)).remote()
        self._awaited: set[asyncio.Future[RemoteResult | None]] = set()
        self._last_message_at = 0.0
        self._has_started = False
        self._serial = 0  # Of its latest bundle.
        self.load = 0  # Samples that it has been asked for, and has not made.
        self.is_dead = self.is_late = False

    @property
    def is_ready(self) -> bool:
        return self._has_started and not (self.is_dead or self.is_late)

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._last_message_at if self.load else 0.0

    def open(self, bundle: Any, serial: int) -> Awaitable[str | None]:
        """Send a bundle; later calls queue behind it. The result is why the node can't be used, if so."""
        self._serial = serial
        return self._opened(self._handle.load.remote(bundle, serial))

    async def _opened(self, reply: Awaitable[str | None]) -> str | None:
        try:
            reason = await reply
        except ray.exceptions.RayTaskError as error:
            reason = failure(error)
        except ray.exceptions.RayError:
            reason, self.is_dead = None, True
        self._has_started = not reason
        return reason

    def ask(
        self, task: bytes, positions: Sequence[int], size: int, epoch: int
    ) -> "asyncio.Future[RemoteResult | None]":
        """Ask for samples. The result is None if the actor dies or is given up."""
        awaited: asyncio.Future[RemoteResult | None] = asyncio.get_running_loop().create_future()
        self._awaited.add(awaited)
        if not self.load:
            self._last_message_at = time.monotonic()
        self.load += size

        def on_reply(reply: "asyncio.Future[RemoteResult]") -> None:
            self.load, self._last_message_at = self.load - size, time.monotonic()
            self.is_late &= self.load > 0
            self.is_dead |= (has_failed := reply.cancelled() or reply.exception() is not None)
            self._awaited.discard(awaited)
            if not awaited.done():
                awaited.set_result(None if has_failed else reply.result())

        call = self._handle.make.remote(task, positions, size, epoch, self._serial)
        asyncio.wrap_future(call.future()).add_done_callback(on_reply)
        return awaited

    def give_up(self) -> None:
        """Stop waiting for its calls. It gets no more work until it has replied to all of them."""
        self.is_late = True
        while self._awaited:
            if not (awaited := self._awaited.pop()).done():
                awaited.set_result(None)

    async def end(self) -> None:
        self.give_up()
        await asyncio.to_thread(ray.kill, self._handle)
