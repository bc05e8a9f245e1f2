"""Batch buffers: shared memory that a worker fills, and reuses once nothing in either process refers to it.

Each buffer is an anonymous file of its own, so the kernel frees it with its last mapping. Its descriptor is
open only until it has been sent.
"""

import os
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from potluck.machine import forks
from potluck.machine.linux import Mapping, anonymous_file, bytes_at
from potluck.steps.torch_internals import untraced

MOST_UNSENT = 16  # Bounds a worker's descriptors. One more may follow, for the rest of a batch.
_WELL_USED = 64  # By then, slower writes to small pages have cost as much as dear huge ones would.

# Linux allows a process 65,530 mappings. Batches that are kept beyond this many move to ordinary memory.
_MOST_KEPT = 8192
_loans: "weakref.WeakValueDictionary[int, Loan]" = weakref.WeakValueDictionary()


class Loan:
    """Lives for as long as any storage that it has made. Then it calls `on_return`.

    It doesn't if the process has forked meanwhile: the child may still be reading the buffer.
    """

    def __init__(self, mapping: Mapping, on_return: Callable[[], object]) -> None:
        self._mapping = mapping
        _loans[id(self)] = self
        weakref.finalize(self, _return_unless_forked, forks.count(), on_return).atexit = False

    def storage(self, offset: int, size: int) -> torch.UntypedStorage:
        """Of exactly this size, or `torch.save` would write the whole buffer."""
        memory = bytes_at(self._mapping.address + offset, size)
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        # Either may outlive the other: `share_memory_` swaps a storage's memory while NumPy views remain.
        vars(memory.obj)["loan"] = vars(storage)["_potluck_loan"] = self
        return storage


@untraced
def _return_unless_forked(fork_count: int, on_return: Callable[[], object]) -> None:
    if forks.count() == fork_count:
        on_return()


class News(NamedTuple):
    """Changes to a worker's buffers since its last batch."""

    added: list[int]  # Their descriptors come with the message, in this order.
    dropped: list[int]


@dataclass(eq=False)
class Buffer:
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


class Stock:
    """The worker's side."""

    def __init__(self, prefetch_factor: int) -> None:
        self._buffers: dict[int, Buffer] = {}
        self._made = 0
        self._batch = 0
        # A buffer that goes unused for this many batches is spare, or the user is keeping its batch.
        self._patience = prefetch_factor + 8
        self.last_batch = 0  # Bytes.
        self.is_lean = False  # Whether to keep no spare buffer.

    def has_descriptors(self) -> bool:
        return sum(buffer.unsent is not None for buffer in self._buffers.values()) < MOST_UNSENT

    def allocate(self, size: int) -> tuple[torch.UntypedStorage, Buffer]:
        capacity = 1 << (size - 1).bit_length()  # Ragged batches can share. Untouched pages cost nothing.
        free = (b for b in self._buffers.values() if b.is_free)
        buffer = next((b for b in free if len(b.mapping.view) == capacity), None) or self._make(
            capacity, size
        )
        buffer.in_worker, buffer.used_at, buffer.touched = True, self._batch, max(buffer.touched, size)
        buffer.uses += 1
        if buffer.uses == _WELL_USED:
            buffer.mapping.merge_pages(size)
        return Loan(buffer.mapping, buffer.leave_worker).storage(0, size), buffer

    def memory(self) -> int:
        return sum(buffer.touched for buffer in self._buffers.values())

    def spare(self) -> int:
        return sum(buffer.touched for buffer in self._buffers.values() if buffer.is_free)

    def addresses(self) -> set[int]:
        return {buffer.mapping.address for buffer in self._buffers.values()}

    def holder_of(self, storage: torch.UntypedStorage) -> Buffer | None:
        """The buffer that is this storage's memory, unless the loader has it from an earlier batch."""
        address = storage.data_ptr()
        return next(
            (b for b in self._buffers.values() if b.mapping.address == address and not b.in_loader), None
        )

    def free(self, numbers: list[int]) -> None:
        """The only method that another thread may call."""
        for number in numbers:
            if buffer := self._buffers.get(number):
                buffer.in_loader = False

    def hand_over(self, buffers: list[Buffer]) -> tuple[News, list[forks.Descriptor]]:
        """End a batch, which lies in these buffers."""
        added = {buffer.number: buffer.unsent for buffer in buffers if buffer.unsent}
        for buffer in buffers:
            buffer.in_loader, buffer.unsent, buffer.used_at = True, None, self._batch
        self._batch += 1
        self.last_batch = sum(buffer.touched for buffer in buffers)
        dropped = [
            number
            for number, buffer in self._buffers.items()
            if self._batch - buffer.used_at > self._patience or (self.is_lean and buffer.is_free)
        ]
        for number in dropped:
            if descriptor := self._buffers.pop(number).unsent:
                descriptor.close()
        return News(list(added), dropped), list(added.values())

    def _make(self, capacity: int, size: int) -> Buffer:
        file = forks.Descriptor(anonymous_file("potluck-batch", capacity))
        mapping = Mapping(file.fd, capacity, writable=True)
        mapping.populate(file.fd, size)
        self._made += 1
        buffer = self._buffers[self._made] = Buffer(self._made, mapping, file)
        return buffer


class Shelf:
    """The loader's side, for one worker."""

    def __init__(self) -> None:
        self._mappings: dict[int, Mapping] = {}
        self._returned: deque[int] = deque()  # Appended to by whichever thread drops a batch.
        forks.disown_in_children(self)

    def update(self, news: News, files: list[forks.Descriptor]) -> None:
        for number in news.dropped:
            self._mappings.pop(number, None)
        for number, file in zip(news.added, files, strict=True):
            self._mappings[number] = Mapping(file.fd, os.fstat(file.fd).st_size, writable=True)

    def borrow(self, number: int) -> Loan:
        returned = self._returned
        return Loan(self._mappings[number], lambda: returned.append(number))

    def take_returned(self) -> list[int]:
        return [self._returned.popleft() for _ in range(len(self._returned))]

    def close(self) -> None:
        """Batches that are still referred to keep their own mappings."""
        self._mappings.clear()

    disown = close


def too_many_kept() -> bool:
    return len(_loans) > _MOST_KEPT
