"""One call of a shared function inside a fetch: reuse its result, recheck it, or compute it."""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from potluck.ahead.opens import note_whole
from potluck.cache import front
from potluck.cache.front import Lookup, derived_key
from potluck.cache.values import Unshareable, decode, encode
from potluck.context.fetch import Fetch
from potluck.context.store import Held, Store
from potluck.machine.timeouts import timeouts
from potluck.memo.files import CONTENT, Answers, Question, UsedFiles
from potluck.memo.keys import CallKey, SharedBase, key_of
from potluck.memo.watch import CallWatch
from potluck.patches import registry

RECHECK_EVERY = 64
MOST_MISSES = 64  # In one worker after the first epoch, if its job has never had a hit.
# After this many calls in a row that could not be shared, only one in `_RETRY_EVERY` is tried.
_MOST_REFUSALS, _RETRY_EVERY = 16, 16
_FIRST_COST_S = 0.05  # How long to expect another worker to take, before any call has been timed.
_MOST_IDENTITIES = 256
_NODE_BYTES = 8  # The bytes of a function's identity that name it to the server.
_RESULT, _QUESTIONS = b"R", b"Q"  # The first byte of a pooled value.

_CHANGED = "its arguments or its own state changed during the call"
_UNSEEN = (
    "may use files that can't be seen. Pass the function the whole path of each file and no folder, and make "
    "no strings in it. If a format may have a second file, such as a header, list them all in key=. Or read "
    "the files outside, and pass their data"
)
_NEVER_HITS = (
    "none of its results has been used again, so few more are pooled. Its input may be random: mark only "
    "what comes before the first random step"
)
_WHOLE_CONFIG = (
    "{} passes on its whole config, so it shares only with runs whose fields are all equal. Pass on just the "
    "fields that are needed."
)

Parts = list[bytes | memoryview]


@dataclass
class CallHistory:
    """What one process has learnt about one shared function."""

    disabled: str | None = None  # Why it is no longer shared at all.
    refusal: str = ""  # Why the latest unshared call was not shared.
    refusals: int = 0  # Unshared calls in a row.
    doubts: int = 0  # Calls that changed their state or read unseen. The first may have set something up.
    cost_s: float | None = None
    key_s: float = 0.0  # What the last key took, with its files.
    size: int = 0
    misses: int = 0  # In a row, after the first epoch.
    hits: dict[bytes, int] = field(default_factory=dict)  # By job and identity.
    passed: bytes = b""  # The note of the latest recheck that passed, in case the pool drops it.
    opens_named: bool | None = None  # Whether each call was seen to open all the files that it names.
    builds_paths: bool = True  # Whether the latest watched call opened a file that it did not name.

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
    _key_s: float = 0.0
    _answers: Answers = field(default_factory=dict)  # Those that the key so far covers.
    _to_recheck: bytes | None = None  # The pooled result, if it is to be compared with a fresh one.

    def result(self) -> Any:
        registry.install()  # A decoder imported during this batch must report the files that it opens.
        try:
            key = self._usable_key()
            return self._run_unshared() if key is None else self._through_pool(key, key.digest)
        finally:
            self._report()

    def _usable_key(self) -> CallKey | None:
        history = self.history
        if history.disabled or history.is_backing_off():
            self._reason = history.disabled or history.refusal
            return None
        try:
            with self._timing_key():
                key = key_of(self.wrapper, self.args, self.kwargs)
        except Unshareable as refusal:
            self._reason = str(refusal)
            return None
        self._identity = key.identity
        if reason := self.store.read(_disabled_key(key)):
            self._reason = history.disabled = reason.decode()
            return None
        if key.reached.has_whole_config:
            self.fetch.counters.warn(_WHOLE_CONFIG.format(self.name))
        return key

    @contextlib.contextmanager
    def _timing_key(self) -> Iterator[None]:
        started, history = time.thread_time(), self.history
        yield
        self._key_s += time.thread_time() - started
        limit_s = math.inf if history.cost_s is None else max(history.cost_s, timeouts.slow_key_s)
        # One slow key means little: the first has to find versions and read code.
        if min(history.key_s, self._key_s) > limit_s:
            raise Unshareable("checking all that it reaches takes longer than calling it")

    def _through_pool(self, key: CallKey, digest: bytes) -> Any:
        """Return the result under a key. The pool may hold questions there, whose answers give the next."""
        history, node = self.history, key.identity[:_NODE_BYTES]
        cost_s = _FIRST_COST_S if history.cost_s is None else history.cost_s
        lookup = Lookup(self.store, self.fetch.counters, digest, node, history.size, cost_s)
        found = front.get_or_compute(lookup, partial(self._use, key), lambda: (self._compute(key, lookup),))
        if isinstance(found, tuple):
            return found[0]
        lookup.count_hit(-1)
        try:
            with self._timing_key(), contextlib.closing(UsedFiles(self.store)) as used:
                for question in found:
                    used.ask(*question)
        except Unshareable as refusal:
            self._reason = str(refusal)
            return self._run_unshared()
        self._answers |= used.answers
        return self._through_pool(key, _next_key(digest, used.answers))

    def _use(self, key: CallKey, held: Held) -> tuple[Any] | list[Question] | None:
        """Return questions; or the result in a tuple, as it may be None; or None if the function must run."""
        if held.data[:1] == _QUESTIONS:
            return msgspec.msgpack.decode(held.data[1:], type=list[Question])
        self.history.size, self.history.misses = len(held.data), 0
        if self._is_due_a_recheck(key):
            self._to_recheck = bytes(held.data)
            return None
        try:
            return (decode(held.data[1:], key.reached.objects()),)
        except ValueError:  # Its class may be in a module that only the call imports.
            return None

    def _is_due_a_recheck(self, key: CallKey) -> bool:
        if len(counts := self.history.hits) > _MOST_IDENTITIES:
            counts.clear()
        name = self._job_key(key.identity, "hits")
        hits = counts[name] = counts.get(name, 0) + 1
        if hits == 1:
            self._note(self._job_key(b"", f"hit of {self.name}"))
        return not self.has_passed(key) or not hits % RECHECK_EVERY

    def has_passed(self, key: CallKey) -> bool:
        """Whether a recheck has passed in any worker of this job. Until then, each hit is rechecked."""
        note = self._job_key(key.identity, "passed")
        if self.history.passed != note and self.store.read(note):
            self.history.passed = note
        return self.history.passed == note

    def _note(self, key: bytes) -> None:
        if self.store.read(key) is None:
            self.store.publish(key, b"1", is_note=True)

    def _job_key(self, identity: bytes, event: str) -> bytes:
        return derived_key(identity, ascii((event, self.store.job)))

    def _never_hits(self) -> bool:
        history = self.history
        history.misses += self.store.plan.is_rereading
        # A few results still go in, so that a function whose calls start to recur gets its first hit.
        is_spared = history.misses <= MOST_MISSES or history.misses % _RETRY_EVERY == 0
        return not is_spared and self.store.read(self._job_key(b"", f"hit of {self.name}")) is None

    def _compute(self, key: CallKey, lookup: Lookup) -> Any:
        if lookup.found:
            return self._run_unshared() if self._to_recheck is None else self._recheck(key, self._to_recheck)
        if self._never_hits():
            self._reason = _NEVER_HITS
            lookup.unclaim()
            return self._run_unshared()
        if not (self.history.builds_paths or self.store.would_take(lookup.key, self.history.size)):
            # The result won't be pooled, so a watch would only tell reading ahead of the files.
            for path in key.reached.leads.keyed_files():
                note_whole(path)
            return self._run_unshared()
        self.fetch.counters.computed += 1
        value, parts, answers = self._run_watched(key)
        if parts is not None:
            self.history.size = size = sum(map(len, parts))
            new = {asked: answer for asked, answer in answers.items() if asked not in self._answers}
            if not new:
                lookup.publish(*parts)
            elif self.store.would_take(result_key := _next_key(lookup.key, new), size):
                self.store.publish(result_key, *parts)
                lookup.publish(_QUESTIONS, msgspec.msgpack.encode(list(new)))
        return value

    def _recheck(self, key: CallKey, pooled: bytes) -> Any:
        self.fetch.counters.rechecked += 1
        try:
            value, parts, _ = self._run_watched(key)
        except Exception:
            self._disable(key, "it raised where the same call had returned a result")
            raise
        if parts is not None and b"".join(parts) != pooled:
            self._disable(key, "the same call gave two different results")
        elif parts is not None:
            self.history.passed = self._job_key(key.identity, "passed")
            self._note(self.history.passed)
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

    def _run_watched(self, key: CallKey) -> tuple[Any, Parts | None, Answers]:
        """Call the function. Return its result, its encoding if the call may be shared, and its files."""
        with contextlib.closing(UsedFiles(self.store)) as used:
            watch = CallWatch(used)
            try:
                for path in () if self.history.opens_named else key.reached.leads.keyed_files():
                    used.ask(CONTENT, path)
            except Unshareable as refusal:
                watch.refusal = str(refusal)
            value = watch.run(self.fetch, self._run)
            try:
                if watch.drew_from:
                    self._disable(key, f"it draws from {watch.drew_from} global random generator")
                elif self._has_all_files(key, watch, used):
                    return value, self._encoded(value, key), used.answers
            except Unshareable as refusal:
                self._reason = str(refusal)
            return value, None, {}

    def _has_all_files(self, key: CallKey, watch: CallWatch, used: UsedFiles) -> bool:
        """Whether `used` has every file that the call may depend on. Raises if a later call's won't."""
        if watch.refusal:
            raise Unshareable(watch.refusal)
        leads, history = key.reached.leads, self.history
        unopened = {path: used.size_of(path) for path in leads.keyed_files() if path not in watch.opened}
        history.opens_named = not unopened and history.opens_named is not False
        history.builds_paths = not watch.opened.issubset(leads.keyed_files())
        used.check_unchanged()
        if not all((CONTENT, os.fsencode(path)) in used.answers for path in leads.keyed_files()):
            history.opens_named = False
            return False
        has_read_text = not all(map(used.holds_only_numbers, watch.may_hold_paths))
        if leads.may_use_unseen(watch.unseen_bytes, unopened, has_read_text):
            raise Unshareable(f"{leads.invisible_reader() or 'C code that it calls'} {_UNSEEN}")
        return all(self._answers.get(asked, now) == now for asked, now in used.answers.items())

    def _encoded(self, value: object, key: CallKey) -> Parts:
        if key.digest != key_of(self.wrapper, self.args, self.kwargs).digest:
            raise Unshareable(_CHANGED)
        try:
            return [_RESULT, *encode(value, key.reached.objects(), key.reached.buffers)]
        except Unshareable as refusal:
            raise Unshareable(f"its result can't be pooled, as {refusal}") from None

    def _disable(self, key: CallKey, reason: str) -> None:
        self._reason = self.history.disabled = reason
        self.store.publish(_disabled_key(key), reason.encode(), is_note=True)

    def _report(self) -> None:
        history, reason, counters = self.history, self._reason, self.fetch.counters
        history.refusals = history.refusals + 1 if reason else 0
        history.key_s = self._key_s or history.key_s
        if reason:
            history.refusal = reason
            counters.leave(self.name, reason)
            history.doubts += (is_doubt := reason.endswith((_CHANGED, _UNSEEN)))
            if not is_doubt or history.doubts > 1:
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


def _next_key(key: bytes, answers: Answers) -> bytes:
    return derived_key(key, ascii(list(answers.items())))


def _disabled_key(key: CallKey) -> bytes:
    """Return the key under which the pool says why this function is no longer shared."""
    return derived_key(key.identity, "caught")
