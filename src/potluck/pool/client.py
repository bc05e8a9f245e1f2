"""A worker's side of the pool: finding, pinning, claiming and publishing, without the server's help."""

import contextlib
import errno
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from potluck.machine.fault_points import reach
from potluck.machine.forks import Descriptor
from potluck.machine.linux import HUGE_PAGE, Mapping, has_address_limit
from potluck.machine.timeouts import timeouts
from potluck.pool import layout
from potluck.pool.cleanup import clear, is_orphaned
from potluck.pool.locks import LEASES, PINS, Locks, claim_position

_LAST_SLOT = layout.BUCKET - layout.SLOT.size
_HEAD = layout.RECORD_HEAD.size


@dataclass(eq=False, slots=True)
class Pinned:
    """A value in the pool. `data` is read-only, and valid until `release`."""

    _client: "PoolClient | None"
    _offset: int
    data: memoryview

    def release(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.unpin(self._offset)


def size_of(parts: Iterable[bytes | memoryview]) -> int:
    return sum([memoryview(part).nbytes for part in parts])


def _write(fd: int, data: memoryview, offset: int) -> int:
    written = os.pwrite(fd, data, offset)
    while written < data.nbytes:
        written += os.pwrite(fd, data.cast("B")[written:], offset + written)
    return written


@dataclass
class _Lease:
    start: int
    end: int
    generation: int
    filled: int
    huge_pages: int = 0


class PoolClient:
    """One thread's access to the pool. Its descriptors and mappings go with it and its last `Pinned`."""

    def __init__(self, pool: Descriptor) -> None:
        self._pool = pool
        self._layout = layout.Layout(size := os.fstat(pool.fd).st_size)
        if self._layout.size != size:
            raise OSError(errno.EINVAL, f"a file of {size:,} bytes is not a pool")
        self._tables = Mapping(pool.fd, self._layout.index, writable=True).view
        self._generations = self._tables[: self._layout.read_flags].cast("Q")  # By block.
        # Under `ulimit -v` the mapping would take the room of the user's code, so values are copied out.
        self._values = None if has_address_limit() else Mapping(pool.fd, size, writable=False)
        # Each stretch of the mapping that has been read takes a page table.
        self._touched: set[int] | None = set() if self._values and size > layout.MOST_MAPPED else None
        self._locks = Locks(pool.fd)
        self._pins: dict[int, int] = {}  # The kernel doesn't count a process's locks on one byte.
        self._claims: set[bytes] = set()
        self._leases: dict[bool, _Lease] = {}  # By whether they are for notes.
        self.is_orphan = False

    def find(self, key: bytes) -> Pinned | None:
        for offset, generation in self._candidates(key):
            if not self._locks.share(PINS + offset):
                continue
            self._pins[offset] = self._pins.get(offset, 0) + 1
            # The server invalidates and then looks for pins, so the check must follow the pin.
            head = os.pread(self._pool.fd, _HEAD, offset)
            end = self._end_of(head, key, offset, generation)
            if end and (data := self._view(offset + _HEAD, end)) is not None:
                return Pinned(self, offset, data)
            self.unpin(offset)
        return None

    def read(self, key: bytes) -> bytes | None:
        """Return a copy of a small value. That needs no pin: if it is current afterwards, it was whole."""
        for offset, generation in self._candidates(key):
            record = os.pread(self._pool.fd, layout.SMALLEST_RECORD, offset)
            if end := self._end_of(record, key, offset, generation):
                if end - offset > len(record):
                    record = os.pread(self._pool.fd, end - offset, offset)
                if self._generations[offset // layout.BLOCK] == generation:
                    return record[_HEAD : end - offset]
        return None

    def unpin(self, offset: int) -> None:
        if others := self._pins.pop(offset) - 1:
            self._pins[offset] = others
        else:
            self._locks.unlock(PINS + offset)

    def claim(self, key: bytes) -> bool:
        """Tell others that this worker is computing the value. Return False if another worker is."""
        if claimed := self._locks.exclude(claim_position(key)):
            self._claims.add(key)
        return claimed

    def unclaim(self, key: bytes) -> None:
        if key in self._claims:
            self._claims.remove(key)
            self._locks.unlock(claim_position(key))

    def accept(self, start: int, end: int, generation: int, for_notes: bool = False) -> None:
        """Start filling a segment, unless the server has taken it back already."""
        self.release_segment(for_notes)
        if not self._layout.segments <= start < end <= self._layout.size:
            return
        if self._locks.share(LEASES + start, end - start):
            self._leases[for_notes] = _Lease(start, end, generation, start + layout.SEGMENT_HEAD.size)
            if not self._is_current(end - 1, generation):
                self.release_segment(for_notes)

    def release_segment(self, for_notes: bool = False) -> None:
        if lease := self._leases.pop(for_notes, None):
            self._locks.unlock(LEASES + lease.start, lease.end - lease.start)

    def leave(self) -> None:
        """Give up the segments and every claim. Pins last until they are released."""
        for for_notes in list(self._leases):
            self.release_segment(for_notes)
        for key in list(self._claims):
            self.unclaim(key)

    def clear_if_orphaned(self, timeout_s: float = 0) -> None:
        """Free the pool's memory if its server has gone. That can take seconds, so a thread finishes it."""
        if not is_orphaned(self._pool.fd, timeout_s):
            return
        self.is_orphan = True
        thread = threading.Thread(target=self._clear, name="potluck-clear", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # No more threads can be had.
            self._clear()
        else:
            thread.join(timeouts.pool_clear_s)

    def has_room(self, size: int, is_note: bool = False) -> bool:
        lease = self._leases.get(is_note)
        return lease is not None and lease.filled + layout.record_size(size) <= lease.end

    def has_slot(self, key: bytes) -> bool:
        return self._free_slot(key) is not None

    def publish(self, key: bytes, *parts: bytes | memoryview, is_note: bool = False) -> None:
        """Copy a value in, if there is room. Writing by `pwrite` turns a lack of memory into an OSError."""
        lease, fd, size = self._leases.get(is_note), self._pool.fd, size_of(parts)
        if lease is None or (end := lease.filled + layout.record_size(size)) > lease.end:
            return
        offset, lease.filled = lease.filled, end
        if not is_note:
            self._prepare_pages(lease, offset)
        position = offset + _HEAD
        for part in parts:
            position += _write(fd, memoryview(part), position)
        reach("value written", fd, position - size, size)
        # In this order, a writer that dies at any point leaves nothing that a reader would take.
        os.pwrite(fd, layout.SEGMENT_HEAD.pack(lease.generation, lease.filled, lease.huge_pages), lease.start)
        os.pwrite(fd, layout.RECORD_HEAD.pack(key, lease.generation, size), offset)
        if (slot := self._free_slot(key)) is not None:
            os.pwrite(fd, layout.SLOT.pack(key, offset, lease.generation), slot)

    def _clear(self) -> None:  # As a method, it keeps the descriptor open while the thread runs.
        clear(self._pool.fd, self._layout)

    def _prepare_pages(self, lease: _Lease, offset: int) -> None:
        """Ask for the huge pages that a record enters first, where they lie wholly within the lease."""
        untouched = lease.start if offset == lease.start + layout.SEGMENT_HEAD.size else offset
        for page in range(layout.round_up(untouched, HUGE_PAGE), lease.filled, HUGE_PAGE):
            if self._values and page + HUGE_PAGE <= lease.end:
                lease.huge_pages += self._values.use_huge_page(self._pool.fd, page)

    def _free_slot(self, key: bytes) -> int | None:
        start = self._layout.bucket_of(key)
        slots = layout.SLOT.iter_unpack(os.pread(self._pool.fd, layout.BUCKET, start))
        for number, (_, offset, generation) in enumerate(slots):
            if not generation or not self._is_current(offset, generation):
                return start + number * layout.SLOT.size
        return None

    def _is_current(self, offset: int, generation: int) -> bool:
        inside = self._layout.segments <= offset < self._layout.size
        return inside and self._generations[offset // layout.BLOCK] == generation != 0

    def _candidates(self, key: bytes) -> Iterator[tuple[int, int]]:
        """Yield the offset and generation of each current slot that names the key."""
        # Through a mapping, merely looking would charge this job for each page of a large pool's index.
        slots, position = os.pread(self._pool.fd, layout.BUCKET, self._layout.bucket_of(key)), -1
        while 0 <= (position := slots.find(key, position + 1)) <= _LAST_SLOT:
            _, offset, generation = layout.SLOT.unpack_from(slots, position)
            if self._is_current(offset, generation) and offset % layout.ALIGNMENT == 0:
                yield offset, generation

    def _end_of(self, head: bytes, key: bytes, offset: int, generation: int) -> int:
        """Return where a record ends and mark it as read, or return 0 unless it is the key's and current."""
        found_key, found_generation, size = layout.RECORD_HEAD.unpack_from(head)
        end = offset + _HEAD + size
        if (
            found_key != key
            or not found_generation == generation == self._generations[offset // layout.BLOCK]
        ):
            return 0
        if not self._is_current(end - 1, generation):
            return 0
        flags = self._tables[self._layout.read_flags_of(offset, end)]
        flags[:] = b"\1" * len(flags)
        return int(end)

    def _view(self, start: int, end: int) -> memoryview | None:
        """Return a range of the pool. Without a mapping it is a copy, which can't be had of over 2 GB."""
        if self._touched is not None:
            self._touch(self._touched, range(start // HUGE_PAGE, (end - 1) // HUGE_PAGE + 1))
        if self._values:
            return self._values.view[start:end]
        return (
            memoryview(data)
            if len(data := os.pread(self._pool.fd, end - start, start)) == end - start
            else None
        )

    def _touch(self, touched: set[int], stretches: range) -> None:
        """Record what was read, and map the pool afresh past `MOST_MAPPED`: only that frees page tables."""
        touched.update(stretches)
        if len(touched) * HUGE_PAGE > layout.MOST_MAPPED:
            touched.intersection_update(stretches)
            with contextlib.suppress(OSError):  # The old one still serves.
                self._values = Mapping(self._pool.fd, self._layout.size, writable=False)
