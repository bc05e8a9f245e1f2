"""Keeping as many actors as the loader wants and its share of the cluster allows."""

import asyncio
import itertools
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from potluck.cluster import messages as e
from potluck.cluster.relay import actors, nodes, routing
from potluck.cluster.relay.actors import Actor

_MOST_REST_S = 60.0  # Of a node whose actors keep dying.
_LOST_S = 60.0  # For which a late actor is kept, beyond the loader's patience.


def refusal(node: nodes.ClusterNode, objection: str) -> str:
    return f"node {node.label} is left out, because {objection}."


class ActorGroup:
    def __init__(
        self,
        own_node: str,
        tell: Callable[[e.Reply], None],
        start: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._own_node, self._tell, self._start = own_node, tell, start
        self._job = os.urandom(8).hex()
        self._serials = itertools.count()
        self._actors: list[Actor] = []
        self._deaths: Counter[str] = Counter()
        self._rests: dict[str, float] = {}
        self._kit: Any = None
        self.nodes: dict[str, nodes.ClusterNode] = {}
        self.barred: set[str] = set()

    @property
    def usable(self) -> dict[str, nodes.ClusterNode]:
        """This machine's CPUs are for the local workers."""
        out = self.barred | {self._own_node}
        return {name: node for name, node in self.nodes.items() if node.cpus and name not in out}

    def allowances(self) -> dict[str, int]:
        return {
            name: routing.allowance(
                node.cpus, [count for job, count in node.jobs.items() if job != self._job]
            )
            for name, node in self.usable.items()
        }

    def ready(self) -> dict[str, list[Actor]]:
        found: dict[str, list[Actor]] = {}
        for actor in self._actors:
            if actor.is_ready and actor.node in self.nodes and actor.node not in self.barred:
                found.setdefault(actor.node, []).append(actor)
        return found

    async def check(self, task: bytes) -> e.Checked:
        tried, refusals = self.usable, []
        answers = await asyncio.gather(*(actors.probe(name, self._kit, task) for name in tried))
        for (name, node), (objection, file) in zip(tried.items(), answers, strict=True):
            if objection and (file is None or os.path.exists(file)):
                self.barred.add(name)
                refusals.append(refusal(node, objection))
        return e.Checked(len(tried) - len(refusals), refusals)

    def hand_out(self, kit: Any) -> None:
        """An actor opens it before it makes any sample that is asked for from now on."""
        self._kit = kit
        for actor in self._actors:
            self._send_kit(actor)

    def adjust(self, wanted: int, patience_s: float) -> None:
        targets, now = Counter(routing.spread(wanted, self.allowances())), time.monotonic()
        for actor in sorted(self._actors, key=lambda actor: not actor.is_ready):
            if actor.silent_s > patience_s:
                actor.give_up()
            if actor.is_dead or actor.node not in self.nodes or actor.silent_s > patience_s + _LOST_S:
                self._mourn(actor, now)
            elif targets[actor.node] > 0:
                targets[actor.node] -= 1
            else:
                self._dismiss(actor)
        for node in targets.elements():
            if self._kit is not None and now >= self._rests.get(node, 0):
                self._actors.append(
                    actor := Actor(node, nodes.actor_name(node, self._job, next(self._serials)))
                )
                self._send_kit(actor)

    def _send_kit(self, actor: Actor) -> None:
        async def hear(answer: Awaitable[str | None]) -> None:
            if (objection := await answer) and (node := self.usable.get(actor.node)):
                self.barred.add(actor.node)
                self._tell(e.Notice(text := refusal(node, objection), text))

        self._start(hear(actor.open(self._kit, next(self._serials))))

    def _mourn(self, actor: Actor, now: float) -> None:
        if now >= self._rests.get(actor.node, 0):
            self._rests[actor.node] = now + min(2 ** self._deaths[actor.node], _MOST_REST_S)
            self._deaths[actor.node] = min(self._deaths[actor.node] + 1, 10)
        where = f"on node {node.label}" if (node := self.nodes.get(actor.node)) else "with its node"
        self._tell(
            e.Notice(f"actor lost {actor.node}", f"a remote worker is lost {where}. Others make its samples.")
        )
        self._dismiss(actor)

    def _dismiss(self, actor: Actor) -> None:
        self._actors.remove(actor)
        self._start(actor.end())
