"""Pickling a batch so that its tensors travel in batch buffers, with no descriptor for each.

Storages are sent whole, so strides, offsets and tensors that share memory arrive as torch would deliver them.
Small ones go inside the pickle. Those that no buffer holds yet are copied: large ones to a buffer each, the
rest to one *mixed* buffer. The exception is a small part of something large that is not in the batch, such
as one row of the whole dataset: only that part is sent.
"""

import io
import pickle
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from potluck.loader.batches.buffers import Buffer, BufferChanges, MappedBuffers, TensorLocation, WorkerBuffers
from potluck.machine.forks import Descriptor
from potluck.machine.linux import bytes_at
from potluck.transforms import kernels
from potluck.transforms.kernels import tensors

SMALL = 16 << 10

_LARGE = 1 << 20
_UNCACHED = 256 << 10
_LONGEST_PICKLE = 48 << 10  # Several replies must fit the socket, or a worker would wait for a busy trainer.
_ALIGNMENT = 64
_IN_MESSAGE = 0  # In place of a buffer's number.
_SHM_MARGIN = 8  # Other workers are about to do the same.
_WASTE = 256 << 10  # A tensor is a mere view if its storage exceeds this, and four times its own size.
_WHOLE = 64 << 10  # Hashing so many bytes costs about as much as picking
_WORDS = 512  # so many words from all over.
_FEWEST_WORDS = 16
_REDUCERS = vars(ForkingPickler)["_extra_reducers"]  # That class would copy them for every batch.
_SPREAD = (np.arange(1, _WORDS + 1) * (5**0.5 - 1) / 2) % 1  # Even at any length, and in step with no row.


class PackedBatch(NamedTuple):
    """A batch as it is sent: its pickle, and where its storages lie in the batch buffers."""

    pickled: bytes | TensorLocation
    places: list[TensorLocation]
    changes: BufferChanges
    fingerprint: int | None  # None if part of the batch travels as a handle, which differs each time.
    mixed: int | bytearray | None  # That buffer's number; or its content, if `ulimit -f` forbids its size.

    @property
    def size(self) -> int:
        pickled = self.pickled.size if isinstance(self.pickled, TensorLocation) else len(self.pickled)
        return pickled + sum(place.size for place in self.places)


@dataclass(eq=False)
class _Span:
    """A range of a storage. A slice would dangle once torch's reducer moves the storage to /dev/shm."""

    storage: torch.UntypedStorage
    start: int
    size: int

    def content(self) -> memoryview:
        return _bytes_of(self.storage)[self.start : self.start + self.size]


def _bytes_of(storage: torch.UntypedStorage) -> memoryview:
    return bytes_at(storage.data_ptr(), storage.nbytes()) if storage.nbytes() else memoryview(bytearray())


def _copy_to_buffer(source: memoryview, out: memoryview) -> None:
    """Copy bytes to a batch buffer, and keep many out of the cache, since this process won't read them."""
    if len(source) >= _UNCACHED and kernels.path:
        tensors.copy_planes(source, out, 1, 1, stream=True)
    else:
        out[:] = source


def _own_storage(content: bytes | memoryview) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(len(content), device="cpu")
    _bytes_of(storage)[:] = content
    return storage


def _placed_storage(index: int) -> torch.UntypedStorage:
    raise pickle.UnpicklingError("a packed batch can only be read together with its buffers")


def _tensor(storage: torch.UntypedStorage, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *geometry)


def _moves_to_dev_shm(storage: torch.UntypedStorage) -> bool:
    """Move a storage to /dev/shm, for torch to send, unless that is too full: some builds would crash."""
    try:
        if not storage.is_shared() and shutil.disk_usage("/dev/shm").free > _SHM_MARGIN * storage.nbytes():
            storage.share_memory_()
    except (OSError, RuntimeError):
        return False
    return storage.is_shared()


class _Packer(pickle.Pickler):
    """A pickler that sets storages aside as spans. What isn't plain CPU memory goes to torch's reducers."""

    def __init__(self, value: object, placing: bool, uncut: Iterable[int] = ()) -> None:
        """Storages at the addresses in `uncut` are sent whole, however little of them a tensor uses."""
        self.file = io.BytesIO()
        super().__init__(self.file)  # torch's protocol. Under a later one, read-only arrays stay read-only.
        self._placing = placing
        self._uncut = set(uncut)
        self._left_to_torch: set[torch.UntypedStorage] = set()
        self.spans: list[_Span] = []
        self.has_handles = False
        self.dump(value)

    def reducer_override(self, obj: Any) -> Any:
        if (reduced := self._reduce(obj)) is NotImplemented and type(obj) in _REDUCERS:
            return _REDUCERS[type(obj)](obj)
        return reduced

    def _reduce(self, obj: Any) -> Any:
        if type(obj) is torch.UntypedStorage and obj.device.type == "cpu":
            if obj in self._left_to_torch:
                return NotImplemented
            self._uncut.add(obj.data_ptr())
            return self._reduce_span(_Span(obj, 0, obj.nbytes()), SMALL)
        if type(obj) is _Span:  # Placed even if small, since its whole storage may come later in the batch.
            return self._reduce_span(obj, 0)
        if isinstance(obj, torch.Tensor) and obj.is_cpu and obj.layout == torch.strided and not obj.is_nested:
            return self._reduce_tensor(obj)
        self.has_handles |= isinstance(obj, torch.Tensor) and not obj.is_cpu
        return NotImplemented

    def _reduce_span(self, span: _Span, most_inline: int) -> Any:
        if span.size <= most_inline or not self._placing:
            return _own_storage, (bytes(span.content()),)
        self.spans.append(span)
        return _placed_storage, (len(self.spans) - 1,)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if not torch._C._has_storage(tensor):
            return NotImplemented
        storage, item = tensor.untyped_storage(), tensor.element_size()
        plain = type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.is_quantized)
        most = max(_WASTE, 4 * tensor.numel() * item)
        if storage.nbytes() <= most or storage.data_ptr() in self._uncut or storage in self._left_to_torch:
            geometry = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
            return (_tensor, (storage, tensor.dtype, *geometry)) if plain else NotImplemented
        last = sum((side - 1) * stride for side, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start, size = int(tensor.storage_offset()) * item, (last + 1) * item if tensor.numel() else 0
        if plain and size <= most:
            part = _Span(storage, start, size)
            return _tensor, (part, tensor.dtype, 0, tuple(tensor.shape), tensor.stride())
        if not _moves_to_dev_shm(storage):
            self._uncut.add(storage.data_ptr())
            return self._reduce_tensor(tensor)
        self._left_to_torch.add(storage)
        self.has_handles = True
        return NotImplemented


def dumps(work: tuple[Any, ...]) -> bytes:
    """Pickle a task's work. Its indices may be tensors, which then go inside the pickle."""
    is_plain = type(work[0]) is int or (type(work[0]) is list and {int}.issuperset(map(type, work[0])))
    return pickle.dumps(work) if is_plain and not work[-1] else _Packer(work, placing=False).file.getvalue()


def pack(value: object, buffers: WorkerBuffers) -> tuple[PackedBatch, list[Descriptor]]:
    """Pack a batch for the trainer. Also return the descriptors of any new buffers, to be sent with it."""
    packer = _Packer(value, placing=True, uncut=buffers.addresses())
    file, spans = packer.file, packer.spans
    digest = None if packer.has_handles else fingerprint(file.getbuffer(), list(map(_Span.content, spans)))
    if long_pickle := file.tell() > _LONGEST_PICKLE:
        spans.append(_Span(_own_storage(file.getbuffer()), 0, file.tell()))
    places, used, mixed = _place(spans, buffers) if spans else ([], [], None)
    pickled = places.pop() if long_pickle else file.getvalue()
    changes, files = buffers.hand_over(used)
    return PackedBatch(pickled, places, changes, digest, mixed), files


def fingerprint(pickled: memoryview, contents: list[memoryview]) -> int:
    """Return the hash by which a worker's replacement shows that it makes the same batches.

    Every batch gets one, so of a large tensor it reads only a fixed number of words, spread evenly over them.
    """
    digest = xxhash.xxh3_64_intdigest(pickled)
    for content in contents:
        if len(content) > max(_WHOLE // len(contents), 8 * _FEWEST_WORDS):
            words = np.frombuffer(content, np.uint64, len(content) // 8)
            spread = _SPREAD[: max(_WORDS // len(contents), _FEWEST_WORDS)]
            content = words[(spread * len(words)).astype(np.intp)].data
        digest = xxhash.xxh3_64_intdigest(content, digest)
    return digest


def _place(
    spans: list[_Span], buffers: WorkerBuffers
) -> tuple[list[TensorLocation], list[Buffer], int | bytearray | None]:
    """Locate each span. Part of a storage that is also sent whole lies within it, to share its memory."""
    wholes = {span.storage: span for span in spans if span.size == span.storage.nbytes()}
    outers = [wholes.get(span.storage, span) for span in spans]
    starts, used, mixed = _store(dict.fromkeys(outers), buffers)
    places = [
        TensorLocation(starts[outer].buffer, starts[outer].offset + span.start - outer.start, span.size)
        for span, outer in zip(spans, outers, strict=True)
    ]
    return places, used, mixed


def _store(
    spans: Iterable[_Span], buffers: WorkerBuffers
) -> tuple[dict[_Span, TensorLocation], list[Buffer], int | bytearray | None]:
    """Copy the spans that no buffer holds yet. Return locations, buffers and `PackedBatch.mixed`."""
    places: dict[_Span, TensorLocation] = {}
    homes: dict[Buffer, torch.UntypedStorage] = {}  # The storages keep a buffer from being allocated twice.
    offsets: dict[_Span, int] = {}
    shared_size = 0
    for span in spans:
        home, offset, buffer = span.storage, span.start, buffers.holder_of(span.storage)
        if buffer is None and span.size >= _LARGE and buffers.can_allocate(span.size):
            (home, buffer), offset = buffers.allocate(span.size), 0
            _copy_to_buffer(span.content(), _bytes_of(home))
        if buffer is not None:
            homes.setdefault(buffer, home)
            places[span] = TensorLocation(buffer.number, offset, span.size)
        else:
            offsets[span] = shared_size
            shared_size += span.size + -span.size % _ALIGNMENT
    if not offsets:
        return places, list(homes), None
    content, number = None, _IN_MESSAGE
    if shared_size > buffers.largest:
        memory = memoryview(content := bytearray(shared_size))
    else:
        home, buffer = buffers.allocate(shared_size)
        homes[buffer], memory, number = home, _bytes_of(home), buffer.number
    for span, offset in offsets.items():
        _copy_to_buffer(span.content(), memory[offset : offset + span.size])
        places[span] = TensorLocation(number, offset, span.size)
    return places, list(homes), content or number


class _Unpacker(pickle.Unpickler):
    storages: list[torch.UntypedStorage]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _placed_storage.__name__):
            return self.storages.__getitem__
        return super().find_class(module, name)


def unpack(packed: PackedBatch, files: list[Descriptor], buffers: MappedBuffers) -> Any:
    """Rebuild a batch in the trainer's process, with its tensors still in the worker's buffers."""
    if not (packed.places or any(packed.changes)) and isinstance(packed.pickled, bytes):
        return pickle.loads(packed.pickled)
    placed = packed.pickled if isinstance(packed.pickled, TensorLocation) else None
    places = [*packed.places, placed] if placed else packed.places
    if isinstance(packed.mixed, bytearray):
        content = memoryview(packed.mixed)
        in_buffers = [place for place in places if place.buffer != _IN_MESSAGE]
        leased = iter(buffers.lease(in_buffers, None, placed, packed.changes, files))
        storages = [
            _own_storage(content[offset : offset + size]) if buffer == _IN_MESSAGE else next(leased)
            for buffer, offset, size in places
        ]
    else:
        storages = buffers.lease(places, packed.mixed, placed, packed.changes, files)
    pickled = packed.pickled if isinstance(packed.pickled, bytes) else bytes(_bytes_of(storages[-1]))
    unpacker = _Unpacker(io.BytesIO(pickled))
    unpacker.storages = [_own_storage(_bytes_of(s)) for s in storages] if buffers.is_full() else storages
    return unpacker.load()
