"""One call of a shared function inside a fetch: reuse its result, recheck it, or compute it."""

import functools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from potluck.cache import front
from potluck.cache.front import Lookup, derived_key
from potluck.cache.values import Unshareable, decode, encode
from potluck.context.fetch import Fetch
from potluck.context.store import Held, Store
from potluck.machine.timeouts import timeouts
from potluck.memo import buffers
from potluck.memo.keys import CallKey, SharedBase, key_of
from potluck.memo.watch import SideEffectWatch
from potluck.patches import registry

FIRST_RECHECKS = 3
RECHECK_EVERY = 64
# After this many calls in a row that could not be shared, only one in `_RETRY_EVERY` is tried.
_MOST_REFUSALS, _RETRY_EVERY = 16, 16
_FIRST_COST_S = 0.05  # How long to expect another worker to take, before any call has been timed.
_MOST_IDENTITIES = 256
_NODE_BYTES = 8  # The bytes of a function's identity that name it to the server.
_CHANGED = "its arguments, its own state or a file changed during the call"

Parts = list[bytes | memoryview]


@dataclass
class CallHistory:
    """What one process has learnt about one shared function."""

    disabled: str | None = None  # Why it is no longer shared at all.
    refusal: str = ""  # Why the latest unshared call was not shared.
    refusals: int = 0  # Unshared calls in a row.
    changes: int = 0  # Calls that changed what they reach. The first may only have set something up.
    cost_s: float | None = None
    key_s: float = 0.0  # What the last key took.
    size: int = 0
    hits: dict[bytes, int] = field(default_factory=dict)

    def is_due_a_recheck(self, identity: bytes) -> bool:
        if len(self.hits) > _MOST_IDENTITIES:
            self.hits.clear()
        hits = self.hits[identity] = self.hits.get(identity, 0) + 1
        return hits <= FIRST_RECHECKS or hits % RECHECK_EVERY == 0

    def is_backing_off(self) -> bool:
        return self.refusals >= _MOST_REFUSALS and self.refusals % _RETRY_EVERY != 0

    def note_cost(self, cost_s: float) -> None:
        self.cost_s = cost_s if self.cost_s is None else 0.8 * self.cost_s + 0.2 * cost_s


@dataclass
class SharedCall:
    """One call of a shared function in a fetch that has a pool."""

    wrapper: SharedBase
    name: str
    history: CallHistory
    fetch: Fetch
    store: Store
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    _identity: bytes | None = None
    _cost_s: float | None = None
    _reason: str | None = None
    _to_recheck: bytes | None = None  # The pooled result, if it is to be compared with a fresh one.

    def result(self) -> Any:
        registry.install()  # A decoder imported during this batch must report the files that it opens.
        try:
            key = self._usable_key()
            return self._run_unshared() if key is None else self._through_pool(key)
        finally:
            self._report()

    def _usable_key(self) -> CallKey | None:
        history = self.history
        if history.disabled or history.is_backing_off():
            self._reason = history.disabled or history.refusal
            return None
        try:
            key = self._timed_key()
        except Unshareable as refusal:
            self._reason = str(refusal)
            return None
        self._identity = key.identity
        if reason := self.store.read(_disabled_key(key)):
            self._reason = history.disabled = reason.decode()
            return None
        return key

    def _timed_key(self) -> CallKey:
        started, history = time.thread_time(), self.history
        key = key_of(self.wrapper, self.args, self.kwargs, self.store)
        # One slow key means little: the first has to find versions and read code.
        previous_s, history.key_s = history.key_s, time.thread_time() - started
        limit_s = math.inf if history.cost_s is None else max(history.cost_s, timeouts.slow_key_s)
        if min(previous_s, history.key_s) > limit_s and not key.reached.files.hashed_once:
            raise Unshareable("checking all that it reaches takes longer than calling it")
        return key

    def _through_pool(self, key: CallKey) -> Any:
        history, node = self.history, key.identity[:_NODE_BYTES]
        cost_s = _FIRST_COST_S if history.cost_s is None else history.cost_s
        lookup = Lookup(self.store, self.fetch.counters, key.digest, node, history.size, cost_s)
        use = functools.partial(self._use, key)
        return front.get_or_compute(lookup, use, lambda: (self._compute(key, lookup),))[0]

    def _use(self, key: CallKey, held: Held) -> tuple[Any] | None:
        """Return the pooled result in a tuple, since it may be None; or None if the function has to run."""
        self.history.size = len(held.data)
        if self.history.is_due_a_recheck(key.identity):
            self._to_recheck = bytes(held.data)
            return None
        try:
            return (decode(held.data),)
        except ValueError:
            self._reason = "the pooled value can't be read"
            return None

    def _compute(self, key: CallKey, lookup: Lookup) -> Any:
        if lookup.found:
            return self._run_unshared() if self._to_recheck is None else self._recheck(key, self._to_recheck)
        self.fetch.counters.computed += 1
        value, parts = self._run_watched(key)
        if parts is not None:
            self.history.size = sum(map(len, parts))
            lookup.publish(*parts)
        return value

    def _recheck(self, key: CallKey, pooled: bytes) -> Any:
        self.fetch.counters.rechecked += 1
        try:
            value, parts = self._run_watched(key)
        except Exception:
            self._disable(key, "it raised where the same call had returned a result")
            raise
        if parts is not None and b"".join(parts) != pooled:
            self._disable(key, "the same call gave two different results")
        return value

    def _run_unshared(self) -> Any:
        self.fetch.counters.computed += 1
        return self._run()

    def _run(self) -> Any:
        started = time.thread_time()
        try:
            return self.wrapper.__wrapped__(*self.args, **self.kwargs)
        finally:
            self._cost_s = time.thread_time() - started
            self.history.note_cost(self._cost_s)

    def _run_watched(self, key: CallKey) -> tuple[Any, Parts | None]:
        """Call the function. Return its result, and the result's encoding if the call may be shared."""
        watch = SideEffectWatch(key.reached.files)
        self.fetch.on_open = watch.on_decoder_open
        try:
            with watch:
                value = self._run()
        finally:
            self.fetch.on_open = None
        if watch.drew_from:
            self._disable(key, f"it draws from {watch.drew_from} global random generator")
            return value, None
        try:
            return value, self._encoded(value, key, watch)
        except Unshareable as refusal:
            self._reason = str(refusal)
            return value, None

    def _encoded(self, value: object, key: CallKey, watch: SideEffectWatch) -> Parts:
        if watch.side_effect:
            raise Unshareable(watch.side_effect)
        if watch.imported_a_decoder or not key.matches(
            key_of(self.wrapper, self.args, self.kwargs, self.store)
        ):
            self.history.changes += 1
            raise Unshareable(_CHANGED)
        try:
            parts = encode(value)
        except Unshareable as refusal:
            raise Unshareable(f"its result can't be pooled, as {refusal}") from None
        if buffers.aliases(value, key.reached.seen, key.reached.buffers):
            raise Unshareable("its result shares memory with its arguments or its state; return a copy")
        return parts

    def _disable(self, key: CallKey, reason: str) -> None:
        self._reason = self.history.disabled = reason
        self.store.publish(_disabled_key(key), reason.encode(), is_note=True)

    def _report(self) -> None:
        history, reason, counters = self.history, self._reason, self.fetch.counters
        history.refusals = history.refusals + 1 if reason else 0
        if reason:
            history.refusal = reason
            counters.leave(self.name, reason)
            if reason != _CHANGED or history.changes > 1:
                counters.warn(_warning(self.name, reason, disabled=history.disabled is not None))
        node = (self._identity or derived_key(b"", ascii(self.name)))[:_NODE_BYTES]
        self.fetch.profiler.note_standalone(self.name, node, self._cost_s, history.size, reason)


def _warning(name: str, reason: str, disabled: bool) -> str:
    if disabled:
        return (
            f"{name} is no longer shared: {reason}. `potluck.shared` is for functions whose result depends "
            "only on their input; move the part that varies out of it."
        )
    return f"{name} is marked with `potluck.shared`, but a call of it was not shared: {reason}."


def _disabled_key(key: CallKey) -> bytes:
    """Return the key under which the pool says why this function is no longer shared."""
    return derived_key(key.identity, "caught")
