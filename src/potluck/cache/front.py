"""Finding a value in the pool, or else claiming, computing and publishing it.

Decodes, the results of steps and the results of shared functions are all computed through `get_or_compute`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import xxhash

from potluck.context.counters import Counters
from potluck.context.store import Held, Store

T = TypeVar("T")


def derived_key(identity: bytes, operation: str) -> bytes:
    """Return the key of an operation's result on the input that has this hash, key or file identity.

    `operation` names all that the result depends on besides that input.
    """
    return xxhash.xxh3_128_digest(identity + operation.encode())


@dataclass(eq=False, slots=True)
class Lookup:
    """One attempt to get one value: its key, how a hit is counted, and what computing it would take."""

    store: Store
    counters: Counters
    key: bytes
    node: bytes | None  # What hits are counted under. None if the caller counts them.
    size: int = 0  # Roughly. Nobody waits for a value that the pool has no room for.
    cost_s: float = 0.0  # Roughly. Bounds the wait for another worker that is computing the value.
    is_step: bool = False  # A step's result is not counted as `reused`, since its file's decode is.
    found: bool = False  # Whether the pool had the value, usable or not.

    def has_room(self) -> bool:
        """Whether the pool lacks the value, and would take it in the hope of a later use."""
        return not self.found and self.store.expects_reuse() and self.store.would_take(self.key, self.size)

    def publish(self, *parts: bytes | memoryview) -> None:
        """Put the value in the pool, if there is room."""
        self.store.publish(self.key, *parts)

    def unclaim(self) -> None:
        """Stop other workers from waiting for the value."""
        self.store.unclaim(self.key)

    def finish(self) -> None:
        """End the computation, whether or not it succeeded."""
        self.unclaim()

    def count_hit(self, count: int = 1) -> None:
        """Count work that the pool has spared, even if no value was read. -1 takes that back."""
        if self.node is not None:
            self.counters.hits[self.node] += count
            self.counters.reused += 0 if self.is_step else count


def get_or_compute(
    lookup: Lookup, use: Callable[[Held], T | None], compute: Callable[[], T], keep_pin: bool = False
) -> T:
    """Return `use(pooled value)`; or `compute()`, if the pool lacks the value or `use` returns None.

    Other workers that want a missing value wait while `compute` runs, which should call `lookup.publish`.
    The pooled bytes last until `use` returns; with `keep_pin`, `use` takes over the duty to release them.
    """
    held = lookup.store.find_or_claim(lookup.key, lookup.size, lookup.cost_s)
    if held is not None and (value := _use(lookup, held, use, keep_pin)) is not None:
        return value
    try:
        return compute()
    finally:
        lookup.finish()


def get(lookup: Lookup, use: Callable[[Held], T | None], keep_pin: bool = False) -> T | None:
    """Return `use(pooled value)`, or None for a miss. It neither waits for a value nor claims it."""
    held = lookup.store.find(lookup.key)
    return None if held is None else _use(lookup, held, use, keep_pin)


def _use(lookup: Lookup, held: Held, use: Callable[[Held], T | None], keep_pin: bool) -> T | None:
    lookup.found = True
    lookup.count_hit()  # Now, since it is a hit even if the steps that `use` goes on to run raise.
    try:
        if (value := use(held)) is None:
            lookup.count_hit(-1)
        return value
    finally:
        if not keep_pin:
            held.release()
