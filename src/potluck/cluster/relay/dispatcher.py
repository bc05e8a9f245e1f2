"""Running a loader's errands: each node makes its samples of a task, and the task goes on to the board."""

import array
import asyncio
import contextlib
import errno
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import ray

from potluck.cluster import messages as e
from potluck.cluster.relay import nodes, routing
from potluck.cluster.relay.actor_group import ActorGroup
from potluck.cluster.relay.actors import Actor, Made
from potluck.machine.forks import Descriptor
from potluck.machine.linux import anonymous_file

_TICK_S, _SURVEY_S = 0.1, 1.0
_HEAD_S = 10.0
_IDLE_S = 60.0  # Without a word from the loader, after which its actors are given back.
_LEAST_SAMPLES = 8  # In a call, if a node's part is divided among its actors.
_CALLS_AHEAD, _MOST_DEPTH = 3, 128  # For each actor; and in batches.
_WHOLE = -1
_RETRY_S = 0.005

_Received = tuple[e.Order, list[Descriptor]]


class Dispatcher:
    def __init__(self, own_node: str, tell: Callable[[e.Reply], None]) -> None:
        self._own_node, self._tell = own_node, tell
        self._staff = ActorGroup(own_node, tell, self._start)
        self._want = e.Want(0, 1.0, math.inf, [])
        self._heard_at = 0.0
        self._board: socket.socket | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._errands: set[asyncio.Task[None]] = set()  # For the latest board.
        self._samples, self._busy_s = 0, 0.0
        self._calls = 1.0  # For a batch, on average.

    async def run(self, receive: Callable[[], _Received]) -> None:
        """Returns only by raising what went wrong in any of its tasks."""
        loop = asyncio.get_running_loop()
        self._failure: asyncio.Future[None] = loop.create_future()
        self._staff.nodes = nodes.survey()

        def listen() -> None:
            while True:
                loop.call_soon_threadsafe(self._obey, *receive())

        loop.set_exception_handler(lambda _, context: self._fail(context.get("exception")))
        threading.Thread(target=listen, daemon=True).start()
        self._start(self._keep_staff())
        self._start(self._keep_surveying())
        await self._failure

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        def finish(task: "asyncio.Task[None]") -> None:
            self._tasks.discard(task)
            self._errands.discard(task)
            self._fail(None if task.cancelled() else task.exception())

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(finish)
        return task

    def _fail(self, error: BaseException | None) -> None:
        if error and not self._failure.done():
            self._failure.set_exception(error)

    async def _keep_staff(self) -> None:
        while True:
            is_idle = time.monotonic() > self._heard_at + _IDLE_S
            self._staff.adjust(0 if is_idle else self._want.actors, self._want.patience_s)
            await asyncio.sleep(_TICK_S)

    async def _keep_surveying(self) -> None:
        while True:
            await asyncio.sleep(_SURVEY_S)
            if time.monotonic() < self._heard_at + _IDLE_S:
                survey = asyncio.ensure_future(asyncio.to_thread(nodes.survey))
                await asyncio.wait([survey], timeout=_HEAD_S)
                if not survey.done():
                    raise TimeoutError(f"its head has not answered in {_HEAD_S:.0f} seconds")
                self._staff.nodes = survey.result()

    def _obey(self, order: e.Order, files: list[Descriptor]) -> None:
        self._heard_at = time.monotonic()
        match order:
            case e.Assignment(probe):
                self._assign(*files)
                if probe is not None:
                    self._start(self._check(probe))
            case e.RemoteTask():
                assert self._board is not None
                self._errands.add(self._start(self._deliver(order.post, self._send_out(order), self._board)))
            case e.CancelTasks():
                for errand in self._errands:
                    errand.cancel()
            case e.Want():
                self._want = order
                self._staff.barred.update(order.shunned)
                self._tell(self._status())

    def _assign(self, kit: Descriptor, board: Descriptor) -> None:
        """Errands that are under way go on to the board that they came for."""
        self._board, self._errands = socket.socket(fileno=os.dup(board.fd)), set()
        with open(kit.fd, "rb", closefd=False) as file:
            file.seek(0)
            self._staff.hand_out(ray.put(file.read()))

    async def _check(self, task: bytes) -> None:
        self._tell(await self._staff.check(task))

    def _status(self) -> e.ClusterStatus:
        ready = sum(map(len, self._staff.ready().values()))
        depth = min(math.ceil(_CALLS_AHEAD * ready / self._calls) + bool(ready), _MOST_DEPTH)
        samples, busy_s, self._samples, self._busy_s = self._samples, self._busy_s, 0, 0.0
        return e.ClusterStatus(ready, sum(self._staff.allowances().values()), samples, busy_s, depth)

    def _send_out(self, errand: e.RemoteTask) -> "list[tuple[Actor, asyncio.Future[Made | None]]]":
        if not (ready := self._staff.ready()):
            return []
        calls = []
        routes = routing.route(errand.names[:1] if errand.is_whole else errand.names, self._weights(ready))
        routes.pop(self._own_node, None)
        for node, places in routes.items():
            count = max(1, min(len(ready[node]), len(places) // _LEAST_SAMPLES))
            for number, actor in enumerate(sorted(ready[node], key=lambda actor: actor.load)[:count]):
                some = [_WHOLE] if errand.is_whole else places[number::count]
                size = len(errand.names if errand.is_whole else some)
                calls.append((actor, actor.ask(errand.task, some, size, errand.epoch)))
        self._calls = max(0.1, 0.9 * self._calls + 0.1 * len(calls))
        return calls

    def _weights(self, ready: dict[str, list[Actor]]) -> dict[str, float]:
        known = self._staff.nodes
        weights: dict[str, float] = {node: len(actors) for node, actors in ready.items()}
        own_cpus = own.cpus if (own := known.get(self._own_node)) else 0
        actors, their_cpus = int(sum(weights.values())), max(1, sum(known[node].cpus for node in ready))
        return weights | {
            self._own_node: routing.own_weight(self._want.own_weight, own_cpus, actors, their_cpus)
        }

    async def _deliver(
        self, post: bytes, calls: "list[tuple[Actor, asyncio.Future[Made | None]]]", board: socket.socket
    ) -> None:
        parts = []
        for actor, call in calls:
            if (made := await call) is None or (node := self._staff.nodes.get(actor.node)) is None:
                continue
            self._samples, self._busy_s = self._samples + made.samples, self._busy_s + made.busy_s
            if made.trouble:
                text = f"node {node.label} leaves some samples to this machine, because {made.trouble}."
                self._tell(e.Notice(f"trouble {actor.node}", text))
            if made.freight is not None:
                parts.append(e.RemoteSamples(actor.node, node.label, made.freight.data))
        await _put_up([post, *e.pack_attachment(parts)], board)


async def _put_up(pieces: Sequence[bytes | memoryview], board: socket.socket) -> None:
    with open(anonymous_file("potluck-delivery", 0), "wb") as file, contextlib.suppress(ConnectionError):
        file.writelines(pieces)
        file.flush()
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file.fileno()]))
        while True:
            try:
                board.sendmsg([b"\0"], [rights], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                return
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS):
                    raise
            await asyncio.sleep(_RETRY_S)
