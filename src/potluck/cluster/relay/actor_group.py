"""Keeping as many actors as the loader wants and its share of the cluster allows."""

import asyncio
import itertools
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from potluck.cluster import messages as m
from potluck.cluster.relay import actors, nodes, routing
from potluck.cluster.relay.actors import Actor

_MOST_BACKOFF_S = 60.0  # Of a node whose actors keep dying.
_LOST_S = 60.0  # For which a late actor is kept, beyond the loader's patience.

_StartTask = Callable[[Coroutine[Any, Any, None]], object]


def refusal(node: nodes.ClusterNode, reason: str) -> str:
    return f"node {node.label} is left out, because {reason}."


class ActorGroup:
    """One job's actors, and the nodes on which they may run."""

    def __init__(self, own_node: str, send: Callable[[m.Reply], None], start: _StartTask) -> None:
        self._own_node, self._send, self._start = own_node, send, start
        self._job = os.urandom(8).hex()
        self._serials = itertools.count()
        self._actors: list[Actor] = []
        self._deaths: Counter[str] = Counter()
        self._retry_at: dict[str, float] = {}
        self._bundle: Any = None
        self.nodes: dict[str, nodes.ClusterNode] = {}
        self.rejected: set[str] = set()

    @property
    def usable(self) -> dict[str, nodes.ClusterNode]:
        """The nodes that may have actors. This machine's CPUs are for the local workers."""
        out = self.rejected | {self._own_node}
        return {name: node for name, node in self.nodes.items() if node.cpus and name not in out}

    def allowances(self) -> dict[str, int]:
        return {
            name: routing.allowance(node.cpus, [n for job, n in node.jobs.items() if job != self._job])
            for name, node in self.usable.items()
        }

    def ready(self) -> dict[str, list[Actor]]:
        found: dict[str, list[Actor]] = {}
        for actor in self._actors:
            if actor.is_ready and actor.node in self.nodes and actor.node not in self.rejected:
                found.setdefault(actor.node, []).append(actor)
        return found

    async def check(self, task: bytes) -> m.Checked:
        tried, refusals = self.usable, []
        replies = await asyncio.gather(*(actors.probe(name, self._bundle, task) for name in tried))
        for (name, node), (reason, file) in zip(tried.items(), replies, strict=True):
            if reason and (file is None or os.path.exists(file)):
                self.rejected.add(name)
                refusals.append(refusal(node, reason))
        return m.Checked(len(tried) - len(refusals), refusals)

    def set_bundle(self, bundle: Any) -> None:
        """Send every actor the bundle, which it loads before any sample that is asked for from now on."""
        self._bundle = bundle
        for actor in self._actors:
            self._send_bundle(actor)

    def adjust(self, wanted: int, patience_s: float) -> None:
        targets, now = Counter(routing.spread(wanted, self.allowances())), time.monotonic()
        for actor in sorted(self._actors, key=lambda actor: not actor.is_ready):
            if actor.silent_s > patience_s:
                actor.give_up()
            if actor.is_dead or actor.node not in self.nodes or actor.silent_s > patience_s + _LOST_S:
                self._remove_lost(actor, now)
            elif targets[actor.node] > 0:
                targets[actor.node] -= 1
            else:
                self._stop(actor)
        for node in targets.elements():
            if self._bundle is not None and now >= self._retry_at.get(node, 0):
                actor = Actor(node, nodes.actor_name(node, self._job, next(self._serials)))
                self._actors.append(actor)
                self._send_bundle(actor)

    def _send_bundle(self, actor: Actor) -> None:
        async def on_reply(reply: Awaitable[str | None]) -> None:
            if (reason := await reply) and (node := self.usable.get(actor.node)):
                self.rejected.add(actor.node)
                self._send(m.Notice(text := refusal(node, reason), text))

        self._start(on_reply(actor.open(self._bundle, next(self._serials))))

    def _remove_lost(self, actor: Actor, now: float) -> None:
        if now >= self._retry_at.get(actor.node, 0):
            self._retry_at[actor.node] = now + min(2 ** self._deaths[actor.node], _MOST_BACKOFF_S)
            self._deaths[actor.node] = min(self._deaths[actor.node] + 1, 10)
        where = f"on node {node.label}" if (node := self.nodes.get(actor.node)) else "with its node"
        text = f"a remote worker is lost {where}. Others make its samples."
        self._send(m.Notice(f"actor lost {actor.node}", text))
        self._stop(actor)

    def _stop(self, actor: Actor) -> None:
        self._actors.remove(actor)
        self._start(actor.end())
