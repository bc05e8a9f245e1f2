"""Running a loader's tasks: each node makes its samples, and the task goes on to the workers' queue."""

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

from potluck.cluster import messages as m
from potluck.cluster.relay import nodes, routing
from potluck.cluster.relay.actor_group import ActorGroup
from potluck.cluster.relay.actors import Actor, RemoteResult
from potluck.machine.forks import Descriptor
from potluck.machine.linux import anonymous_file

_TICK_S, _LIST_NODES_S = 0.1, 1.0
_HEAD_S = 10.0
_IDLE_S = 60.0  # Without a message from the loader, after which its actors are given back.
_LEAST_SAMPLES = 8  # In a call, if a node's part is divided among its actors.
_CALLS_AHEAD, _MOST_DEPTH = 3, 128  # For each actor; and in batches.
_WHOLE = -1
_RETRY_S = 0.005

_Received = tuple[m.Request, list[Descriptor]]
_Calls = list[tuple[Actor, asyncio.Future[RemoteResult | None]]]


class Dispatcher:
    """The relay's event loop."""

    def __init__(self, own_node: str, send: Callable[[m.Reply], None]) -> None:
        self._own_node, self._send = own_node, send
        self._actors = ActorGroup(own_node, send, self._start)
        self._wanted = m.AskActors(0, 1.0, math.inf, [])
        self._last_message_at = 0.0
        self._queue: socket.socket | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._deliveries: set[asyncio.Task[None]] = set()  # Those for the latest queue.
        self._samples, self._busy_s = 0, 0.0
        self._calls = 1.0  # For a batch, on average.

    async def run(self, receive: Callable[[], _Received]) -> None:
        """Handle requests until a coroutine fails, and raise its error."""
        loop = asyncio.get_running_loop()
        self._failure: asyncio.Future[None] = loop.create_future()
        self._actors.nodes = nodes.list_nodes()

        def listen() -> None:
            while True:
                loop.call_soon_threadsafe(self._handle, *receive())

        loop.set_exception_handler(lambda _, context: self._fail(context.get("exception")))
        threading.Thread(target=listen, daemon=True).start()
        self._start(self._keep_adjusting())
        self._start(self._keep_listing_nodes())
        await self._failure

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        def finish(task: "asyncio.Task[None]") -> None:
            self._tasks.discard(task)
            self._deliveries.discard(task)
            self._fail(None if task.cancelled() else task.exception())

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(finish)
        return task

    def _fail(self, error: BaseException | None) -> None:
        if error and not self._failure.done():
            self._failure.set_exception(error)

    async def _keep_adjusting(self) -> None:
        while True:
            is_idle = time.monotonic() > self._last_message_at + _IDLE_S
            self._actors.adjust(0 if is_idle else self._wanted.actors, self._wanted.patience_s)
            await asyncio.sleep(_TICK_S)

    async def _keep_listing_nodes(self) -> None:
        while True:
            await asyncio.sleep(_LIST_NODES_S)
            if time.monotonic() < self._last_message_at + _IDLE_S:
                listing = asyncio.ensure_future(asyncio.to_thread(nodes.list_nodes))
                await asyncio.wait([listing], timeout=_HEAD_S)
                if not listing.done():
                    raise TimeoutError(f"its head has not answered in {_HEAD_S:.0f} seconds")
                self._actors.nodes = listing.result()

    def _handle(self, request: m.Request, files: list[Descriptor]) -> None:
        self._last_message_at = time.monotonic()
        match request:
            case m.SetDataset(probe):
                self._assign(*files)
                if probe is not None:
                    self._start(self._check(probe))
            case m.RemoteTask():
                assert self._queue is not None
                calls = self._call_actors(request)
                self._deliveries.add(self._start(self._deliver(request.queued, calls, self._queue)))
            case m.CancelTasks():
                for task in self._deliveries:
                    task.cancel()
            case m.AskActors():
                self._wanted = request
                self._actors.rejected.update(request.rejected)
                self._send(self._status())

    def _assign(self, bundle: Descriptor, queue: Descriptor) -> None:
        """Switch to a new dataset and queue. Tasks under way still go to the queue that they came for."""
        self._queue, self._deliveries = socket.socket(fileno=os.dup(queue.fd)), set()
        with open(bundle.fd, "rb", closefd=False) as file:
            file.seek(0)
            self._actors.set_bundle(ray.put(file.read()))

    async def _check(self, task: bytes) -> None:
        self._send(await self._actors.check(task))

    def _status(self) -> m.ClusterStatus:
        ready = sum(map(len, self._actors.ready().values()))
        depth = min(math.ceil(_CALLS_AHEAD * ready / self._calls) + bool(ready), _MOST_DEPTH)
        samples, busy_s, self._samples, self._busy_s = self._samples, self._busy_s, 0, 0.0
        return m.ClusterStatus(ready, sum(self._actors.allowances().values()), samples, busy_s, depth)

    def _call_actors(self, task: m.RemoteTask) -> _Calls:
        if not (ready := self._actors.ready()):
            return []
        calls = []
        routes = routing.route(task.names[:1] if task.is_whole else task.names, self._weights(ready))
        routes.pop(self._own_node, None)
        for node, positions in routes.items():
            count = max(1, min(len(ready[node]), len(positions) // _LEAST_SAMPLES))
            for number, actor in enumerate(sorted(ready[node], key=lambda actor: actor.load)[:count]):
                some = [_WHOLE] if task.is_whole else positions[number::count]
                size = len(task.names if task.is_whole else some)
                calls.append((actor, actor.ask(task.task, some, size, task.epoch)))
        self._calls = max(0.1, 0.9 * self._calls + 0.1 * len(calls))
        return calls

    def _weights(self, ready: dict[str, list[Actor]]) -> dict[str, float]:
        known = self._actors.nodes
        weights: dict[str, float] = {node: len(actors) for node, actors in ready.items()}
        own_cpus = own.cpus if (own := known.get(self._own_node)) else 0
        actors, their_cpus = int(sum(weights.values())), max(1, sum(known[node].cpus for node in ready))
        weights[self._own_node] = routing.own_weight(self._wanted.own_weight, own_cpus, actors, their_cpus)
        return weights

    async def _deliver(self, queued: bytes, calls: _Calls, queue: socket.socket) -> None:
        parts = []
        for actor, call in calls:
            if (made := await call) is None or (node := self._actors.nodes.get(actor.node)) is None:
                continue
            self._samples, self._busy_s = self._samples + made.samples, self._busy_s + made.busy_s
            if made.problem:
                text = f"node {node.label} leaves some samples to this machine, because {made.problem}."
                self._send(m.Notice(f"problem {actor.node}", text))
            if made.data is not None:
                parts.append(m.RemoteSamples(actor.node, node.label, made.data.data))
        await _enqueue([queued, *m.pack_attachment(parts)], queue)


async def _enqueue(pieces: Sequence[bytes | memoryview], queue: socket.socket) -> None:
    with open(anonymous_file("potluck-delivery", 0), "wb") as file, contextlib.suppress(ConnectionError):
        file.writelines(pieces)
        file.flush()
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file.fileno()]))
        while True:
            try:
                queue.sendmsg([b"\0"], [rights], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                return
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS):
                    raise
            await asyncio.sleep(_RETRY_S)
