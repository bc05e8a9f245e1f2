"""Running a chain from the latest node that the pool holds, and publishing those that the plan names."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
import xxhash
from PIL import Image

from potluck.protocol.survey import Plan
from potluck.seams.deferred import Decoded
from potluck.seams.entry import NOTE_ROOM, Entry, info_names
from potluck.seams.fetch import Fetch
from potluck.seams.formats import FORMATS
from potluck.seams.pillow import deferred_source, packed_pixels
from potluck.steps import records, values
from potluck.steps.chain import Examined, run_chain
from potluck.steps.meter import Meter
from potluck.steps.route import Route, Stop, trace
from potluck.steps.store import Held, Store
from potluck.steps.view import CHANNELS, Loader

_STATE_ROOM = 6 << 10
_WAIT_S = 0.002
_NO_PLAN = Plan()


def run(steps: Iterable[Examined], value: Any, fetch: Fetch, sealed: bool) -> Any:
    outlet = fetch.outlet if sealed else None
    meter, plan = fetch.surveyor.meter(), fetch.store.plan if fetch.store else _NO_PLAN
    if meter is None and not plan.look_up:
        return run_chain(steps, value, packed_pixels, fetch.tally, outlet)
    route, rest = route_of(steps, fetch, sealed)
    loadable = _is_unread(value) and route.surely_reads(value)
    source, load = _source_of(value, fetch, load_now=loadable and bool(plan.look_up))
    keyed, image = source is not None or loadable, value
    done = skipped = 0
    if source is not None and source.entry is not None and fetch.store is not None:
        passage = _Passage(route, value, source.entry, fetch, fetch.store)
        value, skipped, done = passage.run(plan, meter)
        if not passage.pooled:
            source.publish_if_withheld()
    remaining = itertools.chain([stop.examined for stop in route.stops[done:]], rest)
    value = run_chain(remaining, value, load, fetch.tally, outlet, meter)
    if not keyed and plan.withhold_decodes and (late := fetch.source_of(image)):
        late.publish_if_withheld()
    if meter and fetch.surveyor.note_run(route, keyed, skipped, meter.laps):
        fetch.send_survey(wait=True)
    return value


def route_of(steps: Iterable[Examined], fetch: Fetch, sealed: bool) -> tuple[Route, Iterable[Examined]]:
    if not sealed:
        return trace(steps, fetch.tokens)
    if id(steps) not in fetch.routes:
        route, rest = trace(steps, fetch.tokens)
        fetch.routes[id(steps)] = (route, list(rest))
    return fetch.routes[id(steps)]


def _is_unread(value: Any) -> bool:
    return type(value) in FORMATS and value._im is None and value.mode in CHANNELS


def _source_of(value: Any, fetch: Fetch, load_now: bool) -> tuple[Decoded | None, Loader]:
    """The file that the value is, if it is untouched; and how the steps are to load it."""
    if not isinstance(value, Image.Image):
        return None, packed_pixels
    try:
        source = deferred_source(value) if load_now else fetch.source_of(value)
    except Exception as error:
        _postpone(error, value)
        return None, _load_plainly
    # Steps warn about an image that is over Pillow's limit, so they must run.
    ordinary = value.mode in CHANNELS and value.width * value.height <= (Image.MAX_IMAGE_PIXELS or math.inf)
    return (source if source and source.entry and ordinary else None), packed_pixels


def _load_plainly(image: Image.Image) -> None:
    image.load()


def _postpone(error: Exception, image: Image.Image) -> None:
    """An image that was loaded early, for its key, fails where the library would have loaded it."""

    def load() -> None:
        del vars(image)["load"]
        raise error

    vars(image)["load"] = load


class _Passage:
    """One image's way along a route."""

    def __init__(self, route: Route, image: Image.Image, entry: Entry, fetch: Fetch, store: Store) -> None:
        self._stops, self._image, self._entry, self._fetch, self._store = (
            route.stops,
            image,
            entry,
            fetch,
            store,
        )
        self._origin = entry.key + info_names(image)
        self._draws = b""
        self._claims: list[tuple[int, bytes]] = []  # The latest first.
        self.pooled = False  # Whether the pool now has a node of it, or was found to have no room for one.

    def run(self, plan: Plan, meter: Meter | None) -> tuple[Any, int, int]:
        """The value; how many steps were skipped; and how many are done, up to the last to publish."""
        try:
            value, skipped = self._resume(plan)
            done, self._entry.covered = skipped, True
            for place, key in reversed(self._claims):
                steps = [stop.examined for stop in self._stops[done : place + 1]]
                value = run_chain(steps, value, packed_pixels, self._fetch.tally, None, meter, self._wrap)
                value, done = self._publish(key, value, self._stops[place]), place + 1
                self._store.unclaim(key)
            return value, skipped, done
        finally:
            self._entry.covered = False
            for _, key in self._claims:
                self._store.unclaim(key)

    def _resume(self, plan: Plan) -> tuple[Any, int]:
        for place in reversed(range(len(self._stops))):
            stop = self._stops[place]
            if stop.node not in plan.look_up or (stop.random and not self._fetch.shares_draws):
                continue
            key, publishing = self._key(stop), stop.node in plan.publish
            room = self._fetch.surveyor.size_of(stop.node) + NOTE_ROOM + _STATE_ROOM * stop.random
            held = self._store.find_or_claim(key, room, _WAIT_S) if publishing else self._store.find(key)
            if held is not None and (value := self._take(held)) is not None:
                self._fetch.tally.hits[stop.node] += 1
                self._note_pooled()
                return value, place + 1
            if publishing and held is None:
                if self._store.would_take(key, room):
                    self._claims.append((place, key))
                else:
                    self._store.unclaim(key)
                    self.pooled = True  # The decode, which is larger, shouldn't take its place.
        return self._image, 0

    def _key(self, stop: Stop) -> bytes:
        if stop.random and not self._draws:
            self._draws = records.draws_to_come()
        return records.key_of(stop, self._draws, self._origin)

    def _note_pooled(self) -> None:
        self.pooled = True
        self._entry.vouch()

    def _take(self, held: Held) -> Any:
        """Also leaves the generator as the skipped steps would have. None if the value is of no use."""
        record = records.read(held.data)
        if record.info and record.info != self._info_digest():
            return held.release()
        record.restore_generator()
        if record.mode:
            return self._defer(Decoded(record.mode, record.size, record.body, held), record.inherits)
        try:
            return values.decode(record.body)
        finally:
            held.release()

    def _publish(self, key: bytes, value: Any, stop: Stop) -> Any:
        """Returns the value, or an equal one whose pixels need not be packed again."""
        if value is self._image:
            return value
        plain = type(value) is Image.Image and value.mode in CHANNELS and not value.palette
        if plain and ((inherits := value.info == self._image.info) or not value.info):
            source = self._fetch.source_of(value)
            pixels = source.data if source else memoryview(value.tobytes())
            self._store.publish(key, records.head_of_pixels(stop, value.mode, value.size, inherits), pixels)
            value = value if source else self._wrap(value, value.size, pixels)
        else:
            try:
                parts = values.encode(value)
            except values.Unshareable as reason:
                self._fetch.tally.leave("publishing a step's result", str(reason))
                return value
            info = b"" if isinstance(value, torch.Tensor) else self._info_digest()
            self._store.publish(key, records.head_of_value(stop, info), *parts)
        self._note_pooled()
        return value

    def _wrap(self, like: Image.Image, size: tuple[int, int], pixels: memoryview) -> Image.Image:
        self._fetch.keep(decoded := Decoded(like.mode, size, pixels))
        return decoded.copy_of(like)

    def _defer(self, decoded: Decoded, inherits: bool) -> Image.Image:
        self._fetch.keep(decoded)
        image = decoded.copy_of(self._image)
        if not inherits:
            image.info = {}
        return image

    def _info_digest(self) -> bytes:
        return xxhash.xxh3_64_digest(repr(self._image.info).encode(errors="replace"))
