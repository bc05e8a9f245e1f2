"""The server's side of the pool: opening segments to a writer, and taking them back safely."""

import os

from potluck.machine.forks import Descriptor
from potluck.machine.linux import HUGE_PAGE, Mapping, anonymous_file, discard
from potluck.pool.cleanup import clear
from potluck.pool.layout import BLOCK, GENERATION, SEGMENT_HEAD, Layout, round_up
from potluck.pool.locks import LEASES, OWNER, PINS, Locks


class PoolOwner:
    """The pool as the server holds it. It creates the file, and alone writes the generations."""

    def __init__(self, memory: int) -> None:
        self.layout = Layout(memory)
        self._file = Descriptor(anonymous_file("potluck-pool", self.layout.size))
        self.fd = self._file.fd
        self._tables = Mapping(self.fd, self.layout.index, writable=True).view
        self._locks = Locks(self.fd)
        if not self._locks.exclude(OWNER):
            raise OSError("the kernel has no room for another lock")
        self.can_free = True  # Some sandboxes can't punch holes. The pool then never shrinks.
        self.discard(0, BLOCK)

    @property
    def allocated(self) -> int:
        """The memory that the segments and holes really have, or a little less."""
        return os.fstat(self.fd).st_blocks * 512 - self.layout.segments

    def open(self, start: int, end: int) -> int:
        """Make a segment of free blocks, and return its generation."""
        generation = int.from_bytes(os.urandom(7), "little") + 1
        self._set_generation(start, end, generation)
        self.take_read_share(start, end)
        return generation

    def seal(self, start: int, end: int, generation: int) -> tuple[int, int] | None:
        """Invalidate a segment's unused rest and return its `progress`. None while it has a writer."""
        if not self._locks.exclude(LEASES + start, end - start):
            return None
        filled, huge = self.progress(start, end, generation)
        self._set_generation(filled, end, 0)
        self._locks.unlock(LEASES + start, end - start)
        return filled, huge

    def progress(self, start: int, end: int, generation: int) -> tuple[int, int]:
        """Return how far a segment is filled, in whole blocks, and how many bytes are in huge pages."""
        written_in, filled, huge_pages = SEGMENT_HEAD.unpack(os.pread(self.fd, SEGMENT_HEAD.size, start))
        if written_in != generation:
            return start, 0
        # The last huge page is split when the rest of the segment is freed.
        return min(max(round_up(filled, BLOCK), start), end), max(0, huge_pages - 1) * HUGE_PAGE

    def invalidate(self, start: int, end: int) -> None:
        """Hide the values in a sealed range from every reader that has not pinned them yet."""
        self._set_generation(start, end, 0)

    def is_unpinned(self, start: int, end: int) -> bool:
        """Return whether no value in the range is pinned. An invalidated range may then be reused."""
        if free := self._locks.exclude(PINS + start, end - start):
            self._locks.unlock(PINS + start, end - start)
        return free

    def discard(self, start: int, end: int) -> None:
        """Give the memory of a range that may be reused back to the system."""
        try:
            discard(self.fd, start, end)
        except OSError:
            self.can_free = False

    def take_read_share(self, start: int, end: int) -> float:
        """Return the share of the range that has been read since the last call."""
        flags = self._tables[self.layout.read_flags_of(start, end)]
        share = 1 - flags.tobytes().count(0) / len(flags)
        flags[:] = bytes(len(flags))
        return share

    def close(self) -> None:
        self._locks.close()
        clear(self.fd, self.layout)
        self._file.close()

    def _set_generation(self, start: int, end: int, generation: int) -> None:
        entries = slice(self.layout.generation_at(start), self.layout.generation_at(end))
        self._tables[entries] = GENERATION.pack(generation) * ((end - start) // BLOCK)
