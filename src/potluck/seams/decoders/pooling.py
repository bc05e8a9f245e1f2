"""One call of a decoder during a fetch: take its result from the pool, or decode and publish it.

What is published was decoded from the very bytes that were hashed, whatever has happened to the file since.
After any failure the caller's own call is made, so that errors and their messages are the library's.
"""

import os
import stat
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import xxhash

from potluck.machine.forks import Descriptor
from potluck.machine.linux import anonymous_file
from potluck.protocol.survey import DECODE
from potluck.seams.decoders.arrays import Parts
from potluck.seams.decoders.media import HEAD
from potluck.seams.fetch import Fetch
from potluck.steps.files import File
from potluck.steps.store import Held, Store, content_key, derived_key
from potluck.steps.surveyor import Streak

UNUSUAL = "the call has arguments that are not shared"

_UNREADABLE = "the file is unreadable, changing or very long"
_LONGEST = 256 << 20  # Of a file that is read whole to be hashed.
_SECONDS_PER_BYTE = 1e-7  # Of a file, generously. Bounds the wait for another worker's decode.
# After this many calls in a row that were left to the library, ever fewer are looked at. A look costs as
# much as decoding a small image.
_PATIENCE, _MOST_UNSEEN = 32, 1008


def build_of(module: ModuleType, *versions: object) -> str:
    """Builds of one version may use different codecs, so the installation counts too."""
    file = os.path.realpath(module.__file__ or "")
    changed = os.path.getmtime(file) if os.path.exists(file) else None
    return xxhash.xxh3_128_hexdigest(ascii((file, changed, versions)).encode())


@dataclass(frozen=True)
class Decoder:
    name: str
    build: str
    refusal: Callable[[bytes, int], str | None]  # Given a file's first bytes and its size.
    is_whole: Callable[[bytes], bool]
    pack: Callable[[Any], Parts | None]
    unpack: Callable[[memoryview], Any]

    @cached_property
    def node(self) -> bytes:
        """Not `DECODE` itself, which plans withhold for the sake of Pillow's chains."""
        return DECODE + xxhash.xxh3_64_digest(self.name.encode())[:2]

    def attends(self, fetch: Fetch) -> bool:
        """Whether to look at this call. A marked function's result is pooled in place of its decodes."""
        if (streak := fetch.surveyor.streaks.get(self.name)) is None or not streak.unseen:
            return fetch.store is not None and fetch.on_open is None
        streak.unseen -= 1  # Not through `leave`: the call itself may take microseconds.
        fetch.tally.left_alone[streak.label] += 1
        return False

    def leave(self, fetch: Fetch, reason: str) -> None:
        streak = fetch.surveyor.streaks.setdefault(self.name, Streak(not fetch.surveyor.size_of(self.node)))
        streak.label, streak.length = fetch.tally.leave(self.name, reason), streak.length + 1
        if streak.length >= _PATIENCE:
            streak.unseen = min(streak.length // 2, _MOST_UNSEEN)
            streak.length += streak.unseen


class _Source(NamedTuple):
    key: bytes
    content: bytes


class Call:
    """`flags` is all besides the bytes that decides the result, and is known by its `repr`.

    `own` makes the caller's own call. `decode` makes the same of the given bytes; it may raise or give None.
    `quick` is tried before either, and gives None for the bytes that it leaves to them.
    """

    def __init__(
        self,
        fetch: Fetch,
        decoder: Decoder,
        flags: object,
        own: Callable[[], Any],
        decode: Callable[[bytes], Any],
        quick: Callable[[bytes], Any] = lambda _: None,
    ) -> None:
        assert fetch.store is not None
        self._store: Store = fetch.store
        self._fetch, self._decoder, self._own, self._decode = fetch, decoder, own, decode
        self._quick = quick
        self._recipe = f"{decoder.name} {decoder.build} {flags!r}"

    def of_path(self, path: str) -> Any:
        if (fd := _open_regular(path)) is None:
            return self._leave(_UNREADABLE)
        try:
            found = self._look_at(fd)
        finally:
            os.close(fd)
        return self._finish(found)

    def of_descriptor(self, fd: int) -> Any:
        """Its position is not moved."""
        return self._finish(self._look_at(fd))

    def of_buffer(self, buffer: bytes | memoryview) -> Any:
        if reason := self._decoder.refusal(bytes(buffer[:HEAD]), len(buffer)):
            return self._leave(reason)
        content = bytes(buffer)  # Another thread or process may write to a buffer.
        return self._finish(_Source(content_key(content, self._recipe), content))

    def _look_at(self, fd: int) -> str | _Source | tuple[bytes, Held]:
        """A reason to leave the file alone; or its content; or, without reading that, its pooled result."""
        try:
            if (file := File(fd)).size > _LONGEST:
                return _UNREADABLE
            if reason := self._decoder.refusal(os.pread(fd, HEAD, 0), file.size):
                return reason
            if file.proof:
                key = derived_key(file.pooled_digest(self._store), self._recipe)
                if held := self._store.find(key):
                    return key, held
            content = file.read()
            return _Source(derived_key(file.digest(), self._recipe), content)
        except OSError:  # The library meets the same fault, and reports it in its own way.
            return _UNREADABLE

    def _finish(self, found: str | _Source | tuple[bytes, Held]) -> Any:
        if isinstance(found, str):
            return self._leave(found)
        if not isinstance(found, _Source):
            return self._reuse(*found)
        if not (held := self._store.find(found.key)):
            if not self._decoder.is_whole(found.content):
                return self._leave("the file is incomplete or animated")
            self._fetch.tidy()  # Nobody should wait for this worker's images while it waits.
            cost_s = len(found.content) * _SECONDS_PER_BYTE
            held = self._store.find_or_claim(found.key, self._room(found), cost_s)
        return self._reuse(found.key, held) if held else self._compute(found)

    def _leave(self, reason: str) -> Any:
        self._decoder.leave(self._fetch, reason)
        return self._own()

    def _room(self, source: _Source) -> int:
        return self._fetch.surveyor.size_of(self._decoder.node) or len(source.content)

    def _reuse(self, key: bytes, held: Held) -> Any:
        try:
            size, value = len(held.data), self._decoder.unpack(held.data)
        finally:
            held.release()
        self._fetch.tally.reused += 1
        self._fetch.tally.hits[self._decoder.node] += 1
        self._account(key, None, size)
        return value

    def _compute(self, source: _Source) -> Any:
        try:
            wanted = self._store.would_take(source.key, self._room(source))
            began = time.thread_time() if self._fetch.surveyor.times(self._decoder.node) else None
            if (value := self._quick(source.content)) is None:
                value = self._attempt(source.content) if wanted else self._own()
            cost_s = None if began is None else time.thread_time() - began
            parts = None if value is None else self._decoder.pack(value)
            if wanted and parts:
                self._store.publish(source.key, *parts)
        finally:
            self._store.unclaim(source.key)
        if parts:
            self._fetch.tally.decoded += 1
            self._account(source.key, cost_s, len(parts[1]))
            return value
        self._decoder.leave(self._fetch, "the library could not decode all of the file")
        return self._own() if wanted and value is None else value

    def _attempt(self, content: bytes) -> Any:
        try:
            return self._decode(content)
        except Exception:  # The caller's own call follows, and raises it with the right file's name.
            return None

    def _account(self, key: bytes, cost_s: float | None, size: int) -> None:
        decoder, surveyor = self._decoder, self._fetch.surveyor
        self._fetch.sight(key)
        surveyor.streaks.pop(decoder.name, None)
        surveyor.note_marked(decoder.name, decoder.node, cost_s, size, None)


def as_file(content: bytes, read: Callable[[str], Any]) -> Any:
    """For a library that treats files and buffers differently: `read` gets the path of a private copy."""
    copy = Descriptor(anonymous_file("potluck-decode", 0))
    try:
        return read(f"/proc/self/fd/{copy.fd}") if os.pwrite(copy.fd, content, 0) == len(content) else None
    finally:
        copy.close()


def _open_regular(path: str) -> int | None:
    """Merely opening a pipe or a device has effects. An odd name may mean another file to a C library."""
    if path == "-" or not path.isprintable() or not (path.isascii() or os.fsencode("é") == "é".encode()):
        return None
    try:
        regular = stat.S_ISREG(os.stat(path).st_mode)
        return os.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK) if regular else None
    except OSError:
        return None
