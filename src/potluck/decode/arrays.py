"""One call of a decoder during a fetch: take its result from the pool, or decode and publish it.

What is published was decoded from the very bytes that were hashed, whatever has happened to the file since.
After any failure the caller's own call is made, so that errors and their messages are the library's.
"""

import os
import stat
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import ModuleType
from typing import Any

import xxhash

from potluck.ahead.opens import open_whole
from potluck.cache import front
from potluck.cache.arrays import Parts
from potluck.cache.files import File
from potluck.cache.front import Lookup, derived_key
from potluck.context.decode_history import Backoff
from potluck.context.fetch import Fetch
from potluck.context.interruptions import raise_if_users
from potluck.context.store import Held, Store
from potluck.decode.media import HEAD
from potluck.machine.forks import Descriptor
from potluck.machine.linux import anonymous_file
from potluck.protocol.chains import DECODE

UNUSUAL = "the call has arguments that are not shared"
UNREADABLE = "the file is unreadable, changing or very long"

_LONGEST = 256 << 20  # Of a file that is read whole to be hashed.
_SECONDS_PER_BYTE = 1e-7  # Of a file, generously. Bounds the wait for another worker's decode.
# After this many calls in a row that were left to the library, ever fewer are looked at. A look costs as
# much as decoding a small image.
_BACKOFF_AFTER, _MOST_SKIPPED = 32, 1008


def build_of(module: ModuleType, *versions: object) -> str:
    """Return a hash of a library's versions and installation, since builds may use different codecs."""
    file = os.path.realpath(module.__file__ or "")
    changed = os.path.getmtime(file) if os.path.exists(file) else None
    return xxhash.xxh3_128_hexdigest(ascii((file, changed, versions)).encode())


@dataclass(frozen=True)
class Sharing:
    """One decoding function or class of a library: how its calls are counted, and when they are looked at."""

    name: str
    build: str
    refusal: Callable[[bytes, int], str | None]  # Given a file's first bytes and its size.
    needs_pool: bool = field(default=True, kw_only=True)  # False if its calls have a `quick`.

    @cached_property
    def node(self) -> bytes:
        """The node that counts its results. It is not `DECODE`, which plans withhold for Pillow's chains."""
        return DECODE + xxhash.xxh3_64_digest(self.name.encode())[:2]

    def should_inspect(self, fetch: Fetch) -> bool:
        """Return whether to try the pool for this call: not during a back-off or a shared function."""
        if (backoff := fetch.history.backoffs.get(self.name)) is None or not backoff.to_skip:
            return (fetch.store is not None or not self.needs_pool) and fetch.on_open is None
        backoff.to_skip -= 1  # Not through `leave`: the call itself may take microseconds.
        fetch.counters.left_alone[backoff.label] += 1
        return False

    def leave(self, fetch: Fetch, reason: str) -> None:
        """Count a call that is left to the library, and back off after many of those in a row."""
        backoff = fetch.history.backoffs.setdefault(self.name, Backoff(not fetch.profiler.size_of(self.node)))
        backoff.label, backoff.length = fetch.counters.leave(self.name, reason), backoff.length + 1
        if backoff.length >= _BACKOFF_AFTER:
            backoff.to_skip = min(backoff.length // 2, _MOST_SKIPPED)
            backoff.length += backoff.to_skip

    def note_shared(self, fetch: Fetch, key: bytes, cost_s: float | None, size: int) -> None:
        """Record a call that went through the pool, which ends any back-off."""
        fetch.report_decode(key)
        fetch.history.backoffs.pop(self.name, None)
        fetch.profiler.note_standalone(self.name, self.node, cost_s, size, None)


@dataclass(frozen=True)
class Decoder(Sharing):
    """A function that decodes a whole file: which files are safe to pool, and how a result is stored."""

    is_whole: Callable[[bytes], bool]  # Given all the bytes. False if the library would warn or give a part.
    pack: Callable[[Any], Parts | None]
    unpack: Callable[[memoryview], Any]


@dataclass(eq=False, repr=False)
class DecoderCall:
    """One call of a decoder, on a path, a descriptor or a buffer.

    `flags` is all besides the bytes that decides the result, and is known by its `repr`.
    `own` makes the caller's own call. `decode` makes the same of the given bytes; it may raise or give None.
    `quick` is tried before either, and gives None for the bytes that it leaves to them.
    """

    _fetch: Fetch
    _decoder: Decoder
    _flags: object
    _own: Callable[[], Any]
    _decode: Callable[[bytes], Any]
    _quick: Callable[[bytes], Any] = lambda _: None

    def __post_init__(self) -> None:
        self._settings = f"{self._decoder.name} {self._decoder.build} {self._flags!r}"

    def of_path(self, path: str) -> Any:
        if (fd := open_regular(path)) is None:
            return self._leave(UNREADABLE)
        try:
            return self.of_descriptor(fd)
        finally:
            os.close(fd)

    def of_descriptor(self, fd: int) -> Any:
        """Decode an open file, without moving its position."""
        try:
            size = (file := File(fd)).size
            reason = UNREADABLE if size > _LONGEST else self._decoder.refusal(os.pread(fd, HEAD, 0), size)
            if not reason:
                if not file.proof:
                    file.read()  # Or a long file would be read for its hash, and again for its decode.
                if (value := self._get(file.pooled_digest)) is not None:
                    return value
                content = file.read()
        except OSError:  # The library meets the same fault, and reports it in its own way.
            reason = UNREADABLE
        return self._leave(reason) if reason else self._on_miss(content, file.digest)

    def of_buffer(self, buffer: bytes | memoryview) -> Any:
        if reason := self._decoder.refusal(bytes(buffer[:HEAD]), len(buffer)):
            return self._leave(reason)
        content = bytes(buffer)  # Another thread or process may write to a buffer.
        digest = xxhash.xxh3_128_digest(content)
        value = self._get(lambda _: digest)
        return self._on_miss(content, lambda: digest) if value is None else value

    def _get(self, digest_in: Callable[[Store], bytes]) -> Any:
        if (store := self._fetch.store) is None:
            return None
        return front.get(lookup := self._lookup(store, digest_in(store)), partial(self._use, lookup))

    def _on_miss(self, content: bytes, digest: Callable[[], bytes]) -> Any:
        if (store := self._fetch.store) is None:
            return self._without_pool(content)
        if not self._decoder.is_whole(content):
            return self._leave("the file is incomplete or animated")
        lookup = self._lookup(store, digest())
        lookup.size = self._fetch.profiler.size_of(self._decoder.node) or len(content)
        lookup.cost_s = len(content) * _SECONDS_PER_BYTE
        use, compute = partial(self._use, lookup), partial(self._compute, lookup, content)
        return front.get_or_compute(lookup, use, compute)

    def _without_pool(self, content: bytes) -> Any:
        if (value := _attempt(self._quick, content)) is None:
            return self._leave("there is no pool, and Potluck's JPEG decoder does not take the file")
        self._fetch.counters.decoded += 1
        self._fetch.history.backoffs.pop(self._decoder.name, None)
        return value

    def _lookup(self, store: Store, digest: bytes) -> Lookup:
        return Lookup(store, self._fetch.counters, derived_key(digest, self._settings), self._decoder.node)

    def _leave(self, reason: str) -> Any:
        self._decoder.leave(self._fetch, reason)
        return self._own()

    def _use(self, lookup: Lookup, held: Held) -> Any:
        self._decoder.note_shared(self._fetch, lookup.key, None, len(held.data))
        return self._decoder.unpack(held.data)

    def _compute(self, lookup: Lookup, content: bytes) -> Any:
        wanted = lookup.has_room()
        began = time.thread_time() if self._fetch.profiler.times_node(self._decoder.node) else None
        if (value := _attempt(self._quick, content)) is None:
            value = _attempt(self._decode, content) if wanted else self._own()
        cost_s = None if began is None else time.thread_time() - began
        if value is None or not (parts := self._decoder.pack(value)):
            self._decoder.leave(self._fetch, "the file is damaged, or its result can't be stored")
            return self._own() if wanted and value is None else value
        if wanted:
            lookup.publish(*parts)
        self._fetch.counters.decoded += 1
        self._decoder.note_shared(self._fetch, lookup.key, cost_s, len(parts[1]))
        return value


def _attempt(decode: Callable[[bytes], Any], content: bytes) -> Any:
    try:
        return decode(content)
    except Exception as error:  # The caller's own call follows, and raises it with the right file's name.
        raise_if_users(error)
        return None


def as_file(content: bytes, read: Callable[[str], Any]) -> Any:
    """Call `read` with the path of a private copy, for a library that reads files unlike buffers."""
    copy = Descriptor(anonymous_file("potluck-decode", 0))
    try:
        return read(f"/proc/self/fd/{copy.fd}") if os.pwrite(copy.fd, content, 0) == len(content) else None
    finally:
        copy.close()


def open_regular(path: str, whole: bool = True) -> int | None:
    """Open a regular file. Opening a pipe has effects, and a C library may misread an odd name.

    A file that is taken `whole` may be read ahead.
    """
    if path == "-" or not path.isprintable() or not (path.isascii() or os.fsencode("é") == "é".encode()):
        return None
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        return open_whole(path) if whole else os.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
    except OSError as error:
        raise_if_users(error)
        return None
