"""Pickling a batch so that its tensors travel in batch buffers, with no descriptor for each.

Storages are sent whole, so strides, offsets and tensors that share memory arrive as torch would deliver them.
Small ones go inside the pickle. Those that no buffer holds yet are copied: large ones to a buffer each, the
rest to one that they share.
"""

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from potluck.loader.buffers import Buffer, News, Shelf, Stock, too_many_kept
from potluck.machine.forks import Descriptor
from potluck.machine.linux import bytes_at

SMALL = 16 << 10

_LARGE = 1 << 20
_LONGEST_PICKLE = 48 << 10  # Several answers must fit the socket, or a worker would wait for a busy trainer.
_ALIGNMENT = 64
_WASTE = 256 << 10  # A tensor is a mere view if its storage exceeds this, and four times its own size.


class Place(NamedTuple):
    buffer: int
    offset: int
    size: int


class Parcel(NamedTuple):
    pickled: bytes | Place
    places: list[Place]
    news: News


def _bytes_of(storage: torch.UntypedStorage) -> memoryview:
    return bytes_at(storage.data_ptr(), storage.nbytes()) if storage.nbytes() else memoryview(bytearray())


def _own_storage(content: bytes | memoryview) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(len(content), device="cpu")
    _bytes_of(storage)[:] = content
    return storage


def _placed_storage(index: int) -> torch.UntypedStorage:
    raise pickle.UnpicklingError("a packed batch can only be read together with its buffers")


def _tensor(storage: torch.UntypedStorage, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *geometry)


class _Packer(ForkingPickler):
    """Leaves to torch's own reducers whatever isn't plain memory on the CPU."""

    def __init__(self, file: io.BytesIO, placing: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._placing = placing
        self._left_to_torch: list[torch.UntypedStorage] = []
        self.storages: list[torch.UntypedStorage] = []

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.UntypedStorage and obj.device.type == "cpu":
            if any(obj is storage for storage in self._left_to_torch):
                return NotImplemented
            if obj.nbytes() <= SMALL or not self._placing:
                return _own_storage, (bytes(_bytes_of(obj)),)
            self.storages.append(obj)
            return _placed_storage, (len(self.storages) - 1,)
        if isinstance(obj, torch.Tensor) and obj.is_cpu and obj.layout == torch.strided and not obj.is_nested:
            return self._reduce_tensor(obj)
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if not torch._C._has_storage(tensor):
            return NotImplemented
        storage, item = tensor.untyped_storage(), tensor.element_size()
        plain = type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.is_quantized)
        most = max(_WASTE, 4 * tensor.numel() * item)
        if storage.nbytes() <= most:
            geometry = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
            return (_tensor, (storage, tensor.dtype, *geometry)) if plain else NotImplemented
        # A small part of something large, such as one row of the whole dataset.
        last = sum((side - 1) * stride for side, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start, size = int(tensor.storage_offset()) * item, (last + 1) * item if tensor.numel() else 0
        if plain and size <= most:
            part = storage[start : start + size]
            return _tensor, (part, tensor.dtype, 0, tuple(tensor.shape), tensor.stride())
        self._left_to_torch.append(storage)
        return NotImplemented


def dumps(value: object) -> bytes:
    """For indices, which may be tensors. They go inside the pickle."""
    file = io.BytesIO()
    _Packer(file, placing=False).dump(value)
    return file.getvalue()


def pack(value: object, stock: Stock) -> tuple[Parcel, list[Descriptor]]:
    file = io.BytesIO()
    packer = _Packer(file, placing=True)
    packer.dump(value)
    pickled: bytes | Place = file.getvalue()
    storages = packer.storages
    if long_pickle := file.tell() > _LONGEST_PICKLE:
        storages.append(_own_storage(file.getbuffer()))
    places, buffers = _place(storages, stock)
    if long_pickle:
        pickled = places.pop()
    news, files = stock.hand_over(buffers)
    return Parcel(pickled, places, news), files


def _place(storages: list[torch.UntypedStorage], stock: Stock) -> tuple[list[Place], list[Buffer]]:
    places: dict[int, Place] = {}
    homes: dict[
        Buffer, torch.UntypedStorage
    ] = {}  # The storages keep the buffers from being allocated twice.
    offsets: dict[int, int] = {}
    shared_size = 0
    for index, storage in enumerate(storages):
        size, home = storage.nbytes(), storage
        buffer = stock.holder_of(storage)
        if buffer is None and size >= _LARGE and stock.has_descriptors():
            home, buffer = stock.allocate(size)
            _bytes_of(home)[:] = _bytes_of(storage)
        if buffer is not None:
            homes.setdefault(buffer, home)
            places[index] = Place(buffer.number, 0, size)
        else:
            offsets[index] = shared_size
            shared_size += size + -size % _ALIGNMENT
    if offsets:
        home, buffer = stock.allocate(shared_size)
        homes[buffer] = home
        for index, offset in offsets.items():
            size = storages[index].nbytes()
            _bytes_of(home)[offset : offset + size] = _bytes_of(storages[index])
            places[index] = Place(buffer.number, offset, size)
    return [places[index] for index in range(len(storages))], list(homes)


class _Unpacker(pickle.Unpickler):
    storages: list[torch.UntypedStorage]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _placed_storage.__name__):
            return self.storages.__getitem__
        return super().find_class(module, name)


def unpack(parcel: Parcel, files: list[Descriptor], shelf: Shelf) -> Any:
    shelf.update(parcel.news, files)
    places = [*parcel.places, parcel.pickled] if isinstance(parcel.pickled, Place) else parcel.places
    loans = {number: shelf.borrow(number) for number in {place.buffer for place in places}}
    storages = [loans[place.buffer].storage(place.offset, place.size) for place in places]
    pickled = parcel.pickled
    if isinstance(pickled, Place):
        pickled = bytes(_bytes_of(storages[-1]))
    unpacker = _Unpacker(io.BytesIO(pickled))
    unpacker.storages = [_own_storage(_bytes_of(s)) for s in storages] if too_many_kept() else storages
    return unpacker.load()
