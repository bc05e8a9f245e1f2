"""The interface through which a fetch uses the pool."""

from typing import Protocol

from potluck.protocol.chains import Chain, Plan


class Held(Protocol):
    """A pinned value of the pool, whose `data` is valid until `release`."""

    @property
    def data(self) -> memoryview: ...

    def release(self) -> None: ...


class Store(Protocol):
    """The pool as a fetch uses it: finding, claiming and publishing values by key."""

    @property
    def job(self) -> str: ...

    @property
    def plan(self) -> Plan: ...

    def send_chains(self, chains: list[Chain], wait: bool) -> None: ...

    def find(self, key: bytes) -> Held | None: ...

    def read(self, key: bytes) -> bytes | None:
        """Return a copy of a small value, or None if the pool lacks it."""

    def find_or_claim(self, key: bytes, size: int, cost_s: float) -> Held | None:
        """Return the value, or else claim it. The caller then computes it, and must call `unclaim`.

        If another worker is computing it, this waits for a bounded time that grows with `cost_s`.
        """

    def expects_reuse(self) -> bool: ...

    def would_take(self, key: bytes, size: int, is_note: bool = False) -> bool: ...

    def publish(self, key: bytes, *parts: bytes | memoryview, is_note: bool = False) -> None:
        """Store the parts back to back, if there is room. A note is a small value that outlasts others."""

    def unclaim(self, key: bytes) -> None: ...
