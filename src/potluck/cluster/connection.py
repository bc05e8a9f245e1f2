"""A loader's connection to its cluster, which outlasts its epochs."""

import time

from potluck.cluster import messages as m
from potluck.cluster.borrowing import Borrowing
from potluck.cluster.relay_handle import RelayHandle
from potluck.machine import forks
from potluck.machine.forks import Descriptor
from potluck.machine.notices import say_once

_ASK_S = 0.2
_RETRY_S = 30.0
_SILENCE_S = 10.0  # After which the relay is taken to hang in a call to a cluster that has gone.
_LEAST_PATIENCE_S, _PATIENCE_BATCHES = 3.0, 4


class ClusterConnection:
    """The relay, what it last reported, and the controller. A lost relay is replaced at a later epoch."""

    def __init__(self, address: str, samples: int = 0) -> None:
        self.address = address
        self.samples = samples  # The remote samples that the loader has used.
        self.rejected: set[str] = set()  # The nodes whose samples can't be trusted.
        self.borrowing = Borrowing()
        self.status = m.ClusterStatus()
        self.bundle: Descriptor | None = None  # The one that the relay has.
        self.relays_lost = 0
        self._relay: RelayHandle | None = None
        self.is_checked = False
        self._asked_at: float | None = None
        self._ask_at = self._retry_at = 0.0
        forks.reset_in_children(self)

    def reset_after_fork(self) -> None:
        """Start afresh in a forked child, whose copy of the loader needs a relay of its own."""
        ClusterConnection.__init__(self, self.address, self.samples)

    def check(self, bundle: Descriptor, queue: int, task: bytes) -> None:
        """Start the first relay, and wait until every node has tried the task."""
        relay = RelayHandle(self.address)
        try:
            relay.send(m.SetDataset(task), [bundle.fd, queue])
            _report_checks(relay.await_checks(), self.address)
        except BaseException:
            relay.give_up("it failed its checks")
            raise
        self._relay, self.bundle, self.is_checked = relay, bundle, True

    def assign(self, bundle: Descriptor, queue: int) -> None:
        """Give the relay a later epoch's dataset and queue, starting a new relay if that is due."""
        if self._relay is None and time.monotonic() >= self._retry_at:
            self._relay = RelayHandle(self.address)
        if self._relay and self.bundle is not bundle:
            self._relay.send(m.SetDataset(None), [bundle.fd, queue])
            self.bundle = bundle

    def send(self, request: m.RemoteTask | m.CancelTasks) -> None:
        if self._relay:
            self._relay.send(request)

    def poll(self, batch_s: float, timeout_s: float) -> None:
        """Exchange messages. `batch_s` is a local worker's time for a batch, and `timeout_s` the loader's."""
        if (relay := self._relay) is None:
            return
        now, borrowing = time.monotonic(), self.borrowing
        while reply := relay.receive():
            if isinstance(reply, m.ClusterStatus):
                self.status, self._asked_at = reply, None
                borrowing.window.remote_samples += reply.samples
                borrowing.window.remote_busy_s += reply.busy_s
        if self._asked_at is None and now >= self._ask_at and relay.is_connected:
            patience_s = min(max(_LEAST_PATIENCE_S, _PATIENCE_BATCHES * batch_s), timeout_s / 4)
            relay.send(m.AskActors(borrowing.actors, borrowing.own_weight, patience_s, list(self.rejected)))
            self._asked_at, self._ask_at = now, now + _ASK_S
        elif self._asked_at is not None and now > self._asked_at + min(_SILENCE_S, timeout_s / 3):
            relay.give_up("it does not answer")
        if relay.lost:
            self._lose(relay.lost, now)

    def _lose(self, reason: str, now: float) -> None:
        say_once(
            "cluster lost",
            f"the cluster is lost, because {reason}. The local workers carry on, with the same batches, and "
            "a later epoch tries to connect again.",
        )
        self._relay = self.bundle = self._asked_at = None
        self.status, self._retry_at = m.ClusterStatus(), now + _RETRY_S
        self.relays_lost += 1


def _report_checks(checked: m.Checked, address: str) -> None:
    if checked.refusals and not checked.usable:
        raise RuntimeError(f"cluster={address!r} has no node that can help: " + " ".join(checked.refusals))
    for refusal in checked.refusals:
        say_once(refusal, refusal)
    if not checked.usable:
        say_once("no nodes", "the cluster has no other node with CPUs. It is used once one joins.")
