"""What steps and decoders need of the pool, and the keys that name its values."""

from typing import Protocol

import xxhash

from potluck.protocol.survey import Chain, Plan


class Held(Protocol):
    """A value whose `data` stays right until `release`."""

    @property
    def data(self) -> memoryview: ...

    def release(self) -> None: ...


class Store(Protocol):
    @property
    def plan(self) -> Plan: ...

    def survey(self, chains: list[Chain], wait: bool) -> None: ...

    def find(self, key: bytes) -> Held | None: ...

    def find_or_claim(self, key: bytes, size: int, cost_s: float) -> Held | None:
        """The value; or None, and the caller computes it and then calls `unclaim`, also after a failure.

        If another worker is computing it, this waits for a bounded time that grows with `cost_s`.
        """

    def would_take(self, key: bytes, size: int) -> bool: ...

    def publish(self, key: bytes, *parts: bytes | memoryview) -> None:
        """Store the parts back to back, if there is room."""

    def unclaim(self, key: bytes) -> None: ...


def read_value(store: Store, key: bytes) -> bytes | None:
    """A copy of a small value, or None if the pool lacks it."""
    if (held := store.find(key)) is None:
        return None
    try:
        return bytes(held.data)
    finally:
        held.release()


def content_key(content: bytes, recipe: str) -> bytes:
    """The key of what `recipe` makes of `content`. The recipe names all else that the result depends on."""
    return derived_key(xxhash.xxh3_128_digest(content), recipe)


def derived_key(identity: bytes, recipe: str) -> bytes:
    """The key of what `recipe` makes of the input that has this hash, key or file identity."""
    return xxhash.xxh3_128_digest(identity + recipe.encode())
