"""Remote workers as Ray runs them, and as the relay keeps track of them."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from potluck.machine.timeouts import timeouts


class Made(NamedTuple):
    freight: Any  # An array, which Ray hands over without a copy; or None.
    samples: int
    busy_s: float
    trouble: str | None


class RayWorker:
    def __init__(self) -> None:
        from potluck.cluster.remote_worker import RemoteWorker

        self._worker = RemoteWorker()

    def load(self, kit: bytes, serial: int) -> str | None:
        return self._worker.load(kit, serial)

    def make(self, task: bytes, places: Sequence[int], size: int, epoch: int, serial: int) -> Made:
        packed, *rest = self._worker.make(task, places, size, epoch, serial)
        return Made(packed and np.frombuffer(packed, np.uint8), *rest)  # type: ignore[arg-type]


def _probe(kit: bytes, task: bytes) -> tuple[str | None, str | None]:
    from potluck.cluster.remote_worker import RemoteWorker

    return RemoteWorker().probe(kit, task)


_worker: Any = ray.remote(RayWorker)
_prober: Any = ray.remote(_probe)


def _on(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


async def probe(node: str, kit: Any, task: bytes) -> tuple[str | None, str | None]:
    """It asks for no CPU, so a node that is full answers too. Ray may make an actor of its process."""
    try:
        call = _prober.options(num_cpus=0, max_retries=0, scheduling_strategy=_on(node)).remote(kit, task)
        objection, file = await asyncio.wait_for(call, timeouts.node_probe_s)
    except ray.exceptions.RayError as error:
        return failure(error), None
    except asyncio.TimeoutError:
        return f"it has not made the first batch in {timeouts.node_probe_s:.0f} seconds", None
    return objection, file


def failure(error: BaseException) -> str:
    """Ray's messages end with the remote traceback's last line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    causes = [line for line in lines if line.partition(":")[0].endswith("Error")]
    return f"Potluck can't run there ({(causes or lines or [type(error).__name__])[-1][:300]})"


class Actor:
    def __init__(self, node: str, name: str) -> None:
        self.node = node
        self._handle = _worker.options(name=name, num_cpus=1, scheduling_strategy=_on(node)).remote()
        self._awaited: set[asyncio.Future[Made | None]] = set()
        self._heard_at = 0.0
        self._has_started = False
        self._serial = 0  # Of its latest kit.
        self.load = 0  # Samples that it has been asked for, and has not made.
        self.is_dead = self.is_late = False

    @property
    def is_ready(self) -> bool:
        return self._has_started and not (self.is_dead or self.is_late)

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._heard_at if self.load else 0.0

    def open(self, kit: Any, serial: int) -> Awaitable[str | None]:
        """The result is why it can't work, if that is its node's fault. Later calls queue behind this."""
        self._serial = serial
        return self._opened(self._handle.load.remote(kit, serial))

    async def _opened(self, answer: Awaitable[str | None]) -> str | None:
        try:
            objection = await answer
        except ray.exceptions.RayTaskError as error:
            objection = failure(error)
        except ray.exceptions.RayError:
            objection, self.is_dead = None, True
        self._has_started = not objection
        return objection

    def ask(self, task: bytes, places: Sequence[int], size: int, epoch: int) -> "asyncio.Future[Made | None]":
        """The result is None if it dies or is given up."""
        awaited: asyncio.Future[Made | None] = asyncio.get_running_loop().create_future()
        self._awaited.add(awaited)
        if not self.load:
            self._heard_at = time.monotonic()
        self.load += size

        def hear(answer: "asyncio.Future[Made]") -> None:
            self.load, self._heard_at = self.load - size, time.monotonic()
            self.is_late &= self.load > 0
            self.is_dead |= (has_failed := answer.cancelled() or answer.exception() is not None)
            self._awaited.discard(awaited)
            if not awaited.done():
                awaited.set_result(None if has_failed else answer.result())

        call = self._handle.make.remote(task, places, size, epoch, self._serial)
        asyncio.wrap_future(call.future()).add_done_callback(hear)
        return awaited

    def give_up(self) -> None:
        """It gets no more work until it has answered for all that it has."""
        self.is_late = True
        while self._awaited:
            if not (awaited := self._awaited.pop()).done():
                awaited.set_result(None)

    async def end(self) -> None:
        self.give_up()
        await asyncio.to_thread(ray.kill, self._handle)
