"""Running a chain from the latest node that the pool holds, and publishing those that the plan names."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from PIL import Image

from potluck.cache import front, values
from potluck.cache.front import Lookup
from potluck.context.fetch import Fetch
from potluck.context.meter import Meter
from potluck.context.store import Held
from potluck.decode.deferred import Decoded, DeferredDecodes
from potluck.decode.formats import FORMATS
from potluck.decode.images import deferred_source, packed_pixels
from potluck.decode.record import NOTE_ROOM, DecodeRecord, info_names
from potluck.pipeline import node_values
from potluck.pipeline.prefix import CacheablePrefix, CachePoint, trace
from potluck.pipeline.state import PipelineState
from potluck.protocol.chains import Plan
from potluck.transforms.engine.chain import Examined, run_chain
from potluck.transforms.views.view import CHANNELS, LoadPixels

_STATE_ROOM = 6 << 10
_WAIT_S = 0.002
_NO_PLAN = Plan()


def run(steps: Iterable[Examined], value: Any, fetch: Fetch, sealed: bool) -> Any:
    """Run a chain on a value, using the pool where the plan says so, and timing the run if it is due."""
    slot = fetch.layers[PipelineState].slot if sealed else None
    meter, plan = fetch.profiler.start_run(), fetch.store.plan if fetch.store else _NO_PLAN
    if meter is None and not plan.look_up:
        return run_chain(steps, value, packed_pixels, fetch.counters, slot)
    prefix, rest = prefix_of(steps, fetch.layers[PipelineState], sealed)
    loadable = _is_unread(value) and prefix.surely_reads(value)
    source, load = _source_of(value, fetch, load_now=loadable and bool(plan.look_up))
    keyed, image = source is not None or loadable, value
    done = skipped = 0
    if source is not None and (record := source.record) is not None:
        cached = _CachedRun(prefix.points, value, record, record.key + info_names(value), fetch, plan, meter)
        value, done = cached.advance(len(prefix.points))
        skipped = cached.skipped
        if not cached.pooled:
            source.publish_if_withheld()
    remaining = itertools.chain([point.examined for point in prefix.points[done:]], rest)
    value = run_chain(remaining, value, load, fetch.counters, slot, meter)
    if not keyed and plan.withhold_decodes and (late := fetch.layers[DeferredDecodes].source_of(image)):
        late.publish_if_withheld()
    if meter and fetch.profiler.note_run(prefix.for_profiler(), prefix.obstacle, keyed, skipped, meter.times):
        fetch.send_profile(wait=True)
    return value


def prefix_of(
    steps: Iterable[Examined], state: PipelineState, sealed: bool
) -> tuple[CacheablePrefix, Iterable[Examined]]:
    """Return a chain's cacheable prefix and its other steps. A sealed chain is traced once a batch."""
    if not sealed:
        return trace(steps, state.tokens)
    if id(steps) not in state.prefixes:
        prefix, rest = trace(steps, state.tokens)
        state.prefixes[id(steps)] = (prefix, list(rest))
    return state.prefixes[id(steps)]


def _is_unread(value: Any) -> bool:
    return type(value) in FORMATS and value._im is None and value.mode in CHANNELS


def _source_of(value: Any, fetch: Fetch, load_now: bool) -> tuple[Decoded | None, LoadPixels]:
    """Return the value's decode, if it is an untouched file, and the function that steps load it with."""
    if not isinstance(value, Image.Image):
        return None, packed_pixels
    try:
        source = deferred_source(value) if load_now else fetch.layers[DeferredDecodes].source_of(value)
    except Exception as error:
        _raise_on_load(error, value)
        return None, _load_plainly
    # Steps warn about an image that is over Pillow's limit, so they must run.
    ordinary = value.mode in CHANNELS and value.width * value.height <= (Image.MAX_IMAGE_PIXELS or math.inf)
    return (source if source and source.record and ordinary else None), packed_pixels


def _load_plainly(image: Image.Image) -> None:
    image.load()


def _raise_on_load(error: Exception, image: Image.Image) -> None:
    """Make an image that failed to load early, for its key, raise where the library would have loaded it."""

    def load() -> None:
        del vars(image)["load"]
        raise error

    vars(image)["load"] = load


@dataclass(eq=False, repr=False)
class _CachedRun:
    """One image's way through the cacheable prefix of a chain."""

    _points: list[CachePoint]
    _image: Image.Image
    _record: DecodeRecord
    _origin: bytes  # As in `node_values.key_of`.
    _fetch: Fetch
    _plan: Plan
    _meter: Meter | None
    _draws: bytes = b""
    skipped: int = 0  # How many steps a value from the pool replaced.
    pooled: bool = False  # Whether the pool now has a node of it, or was found to have no room for one.

    def advance(self, most: int) -> tuple[Any, int]:
        """Find or publish the latest node within `most` steps. Return its value and its step count."""
        for done in range(most, 0, -1):
            point = self._points[done - 1]
            if point.node not in self._plan.look_up or (point.random and not self._fetch.shares_draws):
                continue
            lookup, use = self._lookup(point), functools.partial(self._take, done)
            if point.node in self._plan.publish:
                compute = functools.partial(self._compute, lookup, done)
                return front.get_or_compute(lookup, use, compute, keep_pin=True)
            if found := front.get(lookup, use, keep_pin=True):
                return found
        return self._image, 0

    def _lookup(self, point: CachePoint) -> Lookup:
        if point.random and not self._draws:  # No step runs until the last lookup has been made.
            self._draws = node_values.generator_digest()
        key = node_values.key_of(point, self._draws, self._origin)
        room = self._fetch.profiler.size_of(point.node) + NOTE_ROOM + _STATE_ROOM * point.random
        return Lookup(self._record.store, self._fetch.counters, key, point.node, room, _WAIT_S, is_step=True)

    def _compute(self, lookup: Lookup, end: int) -> tuple[Any, int]:
        if not lookup.has_room():
            lookup.unclaim()
            self.pooled |= not lookup.found  # The decode, which is larger, shouldn't take its place.
            return self.advance(end - 1)
        value, done = self.advance(end - 1)
        steps = [point.examined for point in self._points[done:end]]
        with self._record.making_node():
            value = run_chain(
                steps, value, packed_pixels, self._fetch.counters, None, self._meter, self._wrap
            )
            return self._publish(lookup, value, self._points[end - 1]), end

    def _note_pooled(self) -> None:
        self.pooled = True
        self._record.node_is_pooled()

    def _take(self, done: int, held: Held) -> tuple[Any, int] | None:
        """Use a pooled node, and leave the generator as the skipped steps would. None if it doesn't fit."""
        stored = node_values.read(held.data)
        if stored.info and stored.info != self._info_digest():
            held.release()
            return None
        stored.restore_generator()
        if stored.mode:
            decoded = Decoded(stored.mode, stored.size, stored.body, held)
            self._fetch.layers[DeferredDecodes].add(decoded)
            value = decoded.copy_of(self._image)
            if not stored.inherits:
                value.info = {}
        else:
            try:
                value = values.decode(stored.body)
            finally:
                held.release()
        self.skipped = done
        self._note_pooled()
        return value, done

    def _publish(self, lookup: Lookup, value: Any, point: CachePoint) -> Any:
        """Publish a node. Return the value, or an equal one whose pixels need not be packed again."""
        if value is self._image:
            return value
        plain = type(value) is Image.Image and value.mode in CHANNELS and not value.palette
        if plain and ((inherits := value.info == self._image.info) or not value.info):
            source = self._fetch.layers[DeferredDecodes].source_of(value)
            pixels = source.data if source else memoryview(value.tobytes())
            lookup.publish(node_values.head_of_pixels(point, value.mode, value.size, inherits), pixels)
            value = value if source else self._wrap(value, value.size, pixels)
        else:
            try:
                parts = values.encode(value)
            except values.Unshareable as reason:
                self._fetch.counters.leave("publishing a step's result", str(reason))
                return value
            info = b"" if isinstance(value, torch.Tensor) else self._info_digest()
            lookup.publish(node_values.head_of_value(point, info), *parts)
        self._note_pooled()
        return value

    def _wrap(self, like: Image.Image, size: tuple[int, int], pixels: memoryview) -> Image.Image:
        self._fetch.layers[DeferredDecodes].add(decoded := Decoded(like.mode, size, pixels))
        return decoded.copy_of(like)

    def _info_digest(self) -> bytes:
        return xxhash.xxh3_64_digest(repr(self._image.info).encode(errors="replace"))
