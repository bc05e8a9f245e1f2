"""A loaded file's pixels, wherever they are: in the pool, in private memory, or still encoded."""

import os
import threading
import weakref
from collections.abc import Callable

from potluck.cache import front
from potluck.cache.front import Lookup
from potluck.context.fetch import current
from potluck.context.store import Held
from potluck.decode.postponed import PostponedDecode
from potluck.decode.record import DecodeRecord
from potluck.transforms.kernels import Box
from potluck.transforms.operations.packing import Pixels, packed

_all_pins: "weakref.WeakSet[Pins]" = weakref.WeakSet()
_forking: list["Pins"] = []
_fork_lock = threading.RLock()


class Pins:
    """The pins that one fetch holds on decodes in the pool. Only the fetch's thread takes or releases them.

    `lock` is held while pixels are read, since the dataset may hand an image to a thread of its own.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.held: list[tuple[weakref.ref[FileSource], Held]] = []
        with _fork_lock:
            _all_pins.add(self)

    def release_unused(self) -> None:
        """Release the pins of the sources that no image refers to any more."""
        with self.lock:
            for entry in [entry for entry in self.held if entry[0]() is None]:
                self.held.remove(entry)
                entry[1].release()

    def release_all(self) -> None:
        with self.lock:
            self.detach_sources()
            while self.held:
                self.held.pop()[1].release()

    def detach_sources(self) -> None:
        for reference, _ in self.held:
            if source := reference():
                source.leave_pool()


class FileSource:
    """The source of the recordings that start from one file. It reads the file no more once it is made."""

    later: PostponedDecode | None = None  # Without it, there are `_pixels`.
    _pixels: Pixels | None = None
    _is_pinned = _is_unpublished = _has_given_a_part = False

    def __init__(self, record: DecodeRecord, pins: Pins) -> None:
        self.record, self._pins = record, pins

    def find(self) -> bool:
        """Take the decode from the pool if it is there."""
        return front.get(self.record.lookup(), self.use, keep_pin=True) is not None

    def find_or_decode(self, decode: Callable[[], Pixels], postpone: Callable[[], bool]) -> None:
        """Get the pixels now, since decoding may fail. `postpone` is asked first, after any wait."""
        record = self.record
        if record.key is None:
            self._decode(decode)
            return

        def compute() -> None:
            if not postpone():
                self._decode(decode)
                if lookup.store.plan.withhold_decodes:
                    record.publish_notes(with_clean_note=True)
                else:
                    self._publish(lookup)

        front.get_or_compute(lookup := record.lookup(), self.use, compute, keep_pin=True)

    def read(self, box: Box | None, for_step: bool = False) -> memoryview:
        if type(pixels := self._read(box, for_step)) is not memoryview:  # Pillow decoded it.
            pixels = self._pixels = packed(pixels)
        return pixels

    def _read(self, box: Box | None, for_step: bool) -> Pixels:
        record = self.record
        if record.key is None or current.fetch is not record.fetch:
            return self._decode_part(box) if self._pixels is None else self._pixels
        if self._pixels is not None and not self._is_unpublished:
            return self._pixels
        lookup = record.lookup()
        withholds = for_step and lookup.store.plan.withhold_decodes
        if self._pixels is not None:
            return self._pixels if withholds else self._publish(lookup)
        if withholds:
            return self._pixels if self.find() else self._decode_part(box)

        def compute() -> Pixels:
            wanted = lookup.has_room()
            pixels = self._decode_part(None if wanted else box)
            return self._publish(lookup) if wanted else pixels

        return front.get_or_compute(lookup, self.use, compute, keep_pin=True)

    def leave_pool(self) -> None:
        """Stop using pinned pixels. They are copied, unless they can be found or decoded again."""
        if self._is_pinned:
            assert isinstance(self._pixels, memoryview)
            self._pixels, self._is_pinned = None if self.later else memoryview(bytes(self._pixels)), False

    def use(self, held: Held) -> Pixels:
        """Take the pooled decode, and the duty to release it."""
        self._pins.held.append((weakref.ref(self), held))
        self._pixels, self._is_pinned = held.data, True
        self.record.count(decoded=False)
        self.record.publish_notes()
        return held.data

    def _publish(self, lookup: Lookup) -> Pixels:
        self._is_unpublished = False
        if lookup.has_room():
            self._pixels = packed(self._pixels)
            lookup.publish(self._pixels)
            self.record.publish_notes()
        return self._pixels

    def _decode_part(self, box: Box | None) -> Pixels:
        """Decode only the box, unless the decode is to be timed or images tend to be needed again."""
        later, record, history = self.later, self.record, self.record.fetch.history
        assert later is not None
        indexed = record if current.fetch is record.fetch else None  # No other thread may use the pool.
        history.decodes_partly &= not self._has_given_a_part
        is_timed = record.is_timed or record.fetch.profiler.times_decode()
        if (
            box
            and history.decodes_partly
            and not is_timed
            and (pixels := later.part(box, indexed)) is not None
        ):
            self._has_given_a_part = True
            record.count(decoded=True)
            return pixels
        return self._decode(lambda: later.whole(indexed))

    def _decode(self, decode: Callable[[], Pixels]) -> Pixels:
        record, profiler = self.record, self.record.fetch.profiler
        is_timed = (record.is_timed or profiler.times_decode()) and current.fetch is record.fetch
        started = profiler.start() if is_timed else None
        self._pixels, self._is_unpublished = decode(), True
        record.count(decoded=True)
        if started:
            profiler.decode.deferred.add(profiler.stop(started))
        return self._pixels


def _before_fork() -> None:
    """Take every thread's images off the pool, since a child inherits those and none of their pins."""
    _fork_lock.acquire()
    for pins in list(_all_pins):
        pins.lock.acquire()
        _forking.append(pins)
        pins.detach_sources()


def _after_fork(in_child: bool) -> None:
    while _forking:
        pins = _forking.pop()
        if in_child:
            pins.held.clear()  # Or a child that goes on with the fetch would release its parent's pins.
        pins.lock.release()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )
