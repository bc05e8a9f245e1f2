"""Where things lie in the pool, and who writes them.

    generations   8 bytes a block   server    the lease that the block belongs to; 0 while it has none
    read flags    1 byte a block    readers   set when a value there is read; the server clears them
    index         32 bytes a slot   writers   key, offset, generation; 16 slots a bucket
    segments      whole blocks      the one worker that holds its lease
        head      64 bytes                    generation, the offset up to which it is filled, its huge pages
        records   64 bytes and the value      key, generation, length

The index is written without locks and is only a hint. A value counts as found when, with its record pinned,
the record's header names the key and both the header and the table name the slot's generation. Generations
are random and never come back, so neither an old record nor the bytes of a value can pass for a header.
"""

import struct

BLOCK = 1 << 14
ALIGNMENT = 64

GENERATION = struct.Struct("=Q")
SLOT = struct.Struct("=16sQQ")
SEGMENT_HEAD = struct.Struct("=QQQ40x")
RECORD_HEAD = struct.Struct("=16sQQ32x")

BUCKET = 16 * SLOT.size
_POOL_BYTES_PER_BUCKET = 1 << 15  # The index costs 1.6% of the pool.
SMALLEST_RECORD = 3 << 10  # So that the pool fills, and is recycled, before the index does.
_FEWEST_BUCKETS = 16

MOST_MAPPED = 8 << 30  # Of the values, by one process. Its page tables then take 16 MiB.
_MAPPED_PER_TABLE_BYTE = 512


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


def record_size(value_size: int) -> int:
    size = RECORD_HEAD.size + value_size + -value_size % ALIGNMENT
    return size if size > SMALLEST_RECORD else SMALLEST_RECORD


def segment_size(value_size: int) -> int:
    """Return the size of the smallest segment that holds the value."""
    return round_up(SEGMENT_HEAD.size + record_size(value_size), BLOCK)


class Layout:
    """The offsets in a pool of at most `memory` bytes. The tables alone take one block."""

    def __init__(self, memory: int) -> None:
        blocks = max(1, memory // BLOCK)
        self.size = blocks * BLOCK
        self.read_flags = blocks * GENERATION.size
        self.index = round_up(self.read_flags + blocks, BUCKET)
        self.buckets = max(_FEWEST_BUCKETS, self.size // _POOL_BYTES_PER_BUCKET)
        self.segments = round_up(self.index + self.buckets * BUCKET, BLOCK)

    @property
    def page_tables(self) -> int:
        """The most memory that one process's page tables for the pool take."""
        return (self.segments + min(self.size - self.segments, MOST_MAPPED)) // _MAPPED_PER_TABLE_BYTE

    def generation_at(self, offset: int) -> int:
        return offset // BLOCK * GENERATION.size

    def read_flags_of(self, start: int, end: int) -> slice:
        return slice(self.read_flags + start // BLOCK, self.read_flags + (end - 1) // BLOCK + 1)

    def bucket_of(self, key: bytes) -> int:
        return self.index + int.from_bytes(key[:8], "little") % self.buckets * BUCKET
