"""Batch buffers: shared memory that a worker fills, and reuses once nothing in either process refers to it.

Each buffer is an anonymous file of its own, so the kernel frees it with its last mapping. Its descriptor is
open only until it has been sent.
"""

import functools
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from potluck.context.torch_internals import untraced
from potluck.machine import forks
from potluck.machine.linux import Mapping, anonymous_file, bytes_at, has_address_limit, largest_file

MOST_UNSENT = 16  # Bounds a worker's descriptors. One more may follow, for the rest of a batch.
_WELL_USED = 64  # By then, slower writes to small pages have cost as much as dear huge ones would.
_PARTLY_KEPT_STEPS = 3  # A training loop may hold on to the labels a step or two longer than to the images.

# Linux allows a process 65,530 mappings. Batches that are kept beyond this many move to ordinary memory.
_MOST_KEPT = 8192
_leases: "weakref.WeakValueDictionary[int, BufferLease]" = weakref.WeakValueDictionary()


class BufferLease:
    """One use of a batch buffer, which calls `on_return` once the last storage that it has made is gone.

    There is no call if the process has forked meanwhile: the child may still be reading the buffer.
    """

    def __init__(self, mapping: Mapping, on_return: Callable[[], object]) -> None:
        self._mapping = mapping
        _leases[id(self)] = self
        weakref.finalize(self, _return_unless_forked, forks.count(), on_return).atexit = False

    def storage(self, offset: int, size: int, part: object = None) -> torch.UntypedStorage:
        """Make a storage that keeps `part` alive. It has no slack, which `torch.save` would write too."""
        memory = bytes_at(self._mapping.address + offset, size)
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        # Either may outlive the other: `share_memory_` swaps a storage's memory while NumPy views remain.
        vars(memory.obj)["lease"] = vars(storage)["_potluck_lease"] = self, part
        return storage


@untraced
def _return_unless_forked(fork_count: int, on_return: Callable[[], object]) -> None:
    if forks.count() == fork_count:
        on_return()


class _Part:
    """A token that lives for as long as any storage in one range of a buffer."""


class _Parts:
    """The ranges still in use in a buffer that holds several of a batch's storages.

    A script that keeps one of them, such as a mask, must not thereby keep the others.
    """

    def __init__(self, mapping: Mapping, pickle_at: int | None) -> None:
        self._mapping = mapping
        self._pickle_at = pickle_at  # A pickle goes out of use at once, which says nothing about the script.
        self._ranges: list[tuple[int, int, weakref.ref[_Part]]] = []
        self._fork_count = forks.count()
        self._steps = 0  # Since the first part went out of use.

    def track(self, ranges: Iterable[tuple[int, int]]) -> dict[int, _Part]:
        """Return a token for each range, by offset. A range that lies within another shares its token."""
        parts, part, end = {}, _Part(), -1
        for offset, size in sorted(ranges, key=lambda span: (span[0], -span[1])):
            if offset + size > end and size:
                part, end = _Part(), offset + size
                self._ranges.append((offset, end, weakref.ref(part)))
            parts[offset] = part
        return parts

    def step(self) -> bool:
        """Count a training step. Return whether the script seems to be keeping only some of the parts."""
        self._steps += any(part() is None for start, _, part in self._ranges if start != self._pickle_at)
        return self._steps >= _PARTLY_KEPT_STEPS

    def trim(self) -> None:
        """Free the unused ranges, now and as they come. The buffer must never be filled again."""
        used = [(start, end, part) for start, end, ref in self._ranges if (part := ref())]
        if not used or forks.count() != self._fork_count:  # A child may be reading any of them.
            return
        unused_from = 0
        for start, end, part in used:
            self._mapping.discard(unused_from, start)
            discard, unused_from = functools.partial(self._mapping.discard, start, end), end
            weakref.finalize(part, _return_unless_forked, self._fork_count, discard).atexit = False
        self._mapping.discard(unused_from, len(self._mapping.view))


# Since a worker's last batch: its new buffers, whose descriptors come with the message, and those dropped.
BufferChanges = tuple[list[int], list[int]]


class TensorLocation(NamedTuple):
    """Where a storage lies in a worker's batch buffers."""

    buffer: int
    offset: int
    size: int


@dataclass(eq=False)
class Buffer:
    """One batch buffer in its worker. It is free when neither process refers to it."""

    number: int
    mapping: Mapping
    unsent: forks.Descriptor | None
    used_at: int = 0
    uses: int = 0
    touched: int = 0  # Bytes.
    in_worker: bool = False
    in_loader: bool = False

    @property
    def is_free(self) -> bool:
        return not (self.in_worker or self.in_loader)

    def leave_worker(self) -> None:
        self.in_worker = False


class WorkerBuffers:
    """The batch buffers of one worker, which allocates, reuses and drops them."""

    def __init__(self, prefetch_factor: int) -> None:
        self._buffers: dict[int, Buffer] = {}
        self._made = 0
        self._batch = 0
        # A buffer that goes unused for this many batches is not needed, or the user is keeping its batch.
        self._patience = prefetch_factor + 8
        self.last_batch = 0  # Bytes.
        self.keeps_no_spare = False  # Whether to drop each buffer as soon as it is free.
        self.largest = largest_file()  # No buffer can be larger.
        # Under `ulimit -v`, a buffer is mapped only while its batch is in use, as under torch.
        self._is_single_use = has_address_limit()
        self._dropped: list[int] = []  # The loader has yet to hear of them.

    def can_allocate(self, size: int) -> bool:
        unsent = sum(buffer.unsent is not None for buffer in self._buffers.values())
        return size <= self.largest and unsent < MOST_UNSENT

    def allocate(self, size: int) -> tuple[torch.UntypedStorage, Buffer]:
        rounded = 1 << (size - 1).bit_length()  # Ragged batches can share. Untouched pages cost nothing.
        capacity = size if self._is_single_use else min(rounded, self.largest)
        fitting = (b for b in self._buffers.values() if b.is_free and len(b.mapping.view) == capacity)
        buffer = next(fitting, None) or self._make(capacity, size)
        buffer.in_worker, buffer.used_at, buffer.touched = True, self._batch, max(buffer.touched, size)
        buffer.uses += 1
        if buffer.uses == _WELL_USED:
            buffer.mapping.merge_pages(size)
        return BufferLease(buffer.mapping, buffer.leave_worker).storage(0, size), buffer

    def memory(self) -> int:
        return sum(buffer.touched for buffer in self._buffers.values())

    def unused(self) -> int:
        return sum(buffer.touched for buffer in self._buffers.values() if buffer.is_free)

    def addresses(self) -> set[int]:
        return {buffer.mapping.address for buffer in self._buffers.values()}

    def holder_of(self, storage: torch.UntypedStorage) -> Buffer | None:
        """Return the buffer that is this storage's memory, unless the loader has it from an earlier batch."""
        address = storage.data_ptr()
        holders = (b for b in self._buffers.values() if b.mapping.address == address and not b.in_loader)
        return next(holders, None)

    def free(self, numbers: list[int]) -> None:
        """Record that the loader has returned these buffers. No other method is for another thread."""
        for number in numbers:
            if buffer := self._buffers.get(number):
                buffer.in_loader = False

    def hand_over(self, buffers: list[Buffer]) -> tuple[BufferChanges, list[forks.Descriptor]]:
        """End a batch that lies in these buffers. Return the changes and the descriptors to send with it."""
        if not (buffers or self._buffers or self._dropped or self.last_batch):
            return ([], []), []
        added = {buffer.number: buffer.unsent for buffer in buffers if buffer.unsent}
        for buffer in buffers:
            buffer.in_loader, buffer.unsent, buffer.used_at = True, None, self._batch
        self._batch += 1
        self.last_batch = sum(buffer.touched for buffer in buffers)
        for buffer in list(self._buffers.values()):
            is_old = self._batch - buffer.used_at > self._patience
            if is_old or self._is_single_use or (self.keeps_no_spare and buffer.is_free):
                self.drop(buffer.number)
        dropped, self._dropped = self._dropped, []
        return (list(added), dropped), list(added.values())

    def drop(self, number: int) -> None:
        """Never fill a buffer again. Its memory goes when its batch and the loader's mapping have."""
        if buffer := self._buffers.pop(number, None):
            self._dropped.append(number)
            if buffer.unsent:
                buffer.unsent.close()

    def drop_unused(self) -> None:
        """Free the unused buffers' memory at once, though the loader still maps them."""
        for buffer in [buffer for buffer in self._buffers.values() if buffer.is_free]:
            buffer.mapping.discard(0, len(buffer.mapping.view))
            self.drop(buffer.number)

    def _make(self, capacity: int, size: int) -> Buffer:
        file = forks.Descriptor(anonymous_file("potluck-batch", capacity))
        mapping = Mapping(file.fd, capacity, writable=True)
        mapping.populate(file.fd, size)
        self._made += 1
        buffer = self._buffers[self._made] = Buffer(self._made, mapping, file)
        return buffer


class MappedBuffers:
    """One worker's batch buffers, as the trainer's process maps and leases them."""

    def __init__(self) -> None:
        self._mappings: dict[int, Mapping] = {}
        self._leased: dict[int, _Parts | None] = {}
        self._returned: deque[int] = deque()  # Appended to by whichever thread drops a batch.
        forks.reset_in_children(self)

    def lease(
        self,
        places: list[TensorLocation],
        mixed: int | None,
        pickled: TensorLocation | None,
        changes: BufferChanges,
        files: list[forks.Descriptor],
    ) -> list[torch.UntypedStorage]:
        """Return a batch's storages. `mixed` is the buffer, if any, into which several have been copied."""
        added, dropped = changes
        for number, file in zip(added, files, strict=True):
            self._mappings[number] = Mapping(file.fd, os.fstat(file.fd).st_size, writable=True)
        leases, parts = {}, {}
        for number in {place.buffer for place in places}:
            mapping, ranges = self._mappings[number], None
            leases[number] = BufferLease(mapping, functools.partial(self._returned.append, number))
            if number == mixed:
                ranges = _Parts(mapping, pickled.offset if pickled and pickled.buffer == mixed else None)
                parts = ranges.track((offset, size) for buffer, offset, size in places if buffer == mixed)
            self._leased[number] = ranges
        storages = [leases[n].storage(at, size, parts[at] if n == mixed else None) for n, at, size in places]
        for number in dropped:
            self._drop(number)
        return storages

    def take_returned(self) -> list[int]:
        """Return the buffers that the worker may fill again. Call it about once for each training step."""
        if not (self._leased or self._returned):
            return []
        returned = [self._returned.popleft() for _ in range(len(self._returned))]
        for number in returned:
            self._leased.pop(number, None)
        for number, parts in self._leased.copy().items():
            if parts and parts.step():
                self._drop(number)
        return [number for number in returned if number in self._mappings]

    @staticmethod
    def is_full() -> bool:
        """Return whether the script keeps so many batches that later ones must leave their buffers."""
        return len(_leases) > _MOST_KEPT

    def mapped(self) -> int:
        return sum(len(mapping.view) for mapping in self._mappings.copy().values())

    def drop_leased(self) -> list[int]:
        """Leave the buffers that are in use to go with their batches. Return their numbers."""
        for number in (leased := list(self._leased)):
            self._drop(number)
        return leased

    def close(self) -> None:
        """Batches that are still referred to keep their own mappings."""
        self.drop_leased()
        self._mappings.clear()

    def reset_after_fork(self) -> None:
        self._leased.clear()
        self._mappings.clear()

    def _drop(self, number: int) -> None:
        """Unmap a buffer that the worker has dropped, or will never be told is free."""
        self._mappings.pop(number, None)
        if parts := self._leased.pop(number, None):
            parts.trim()
