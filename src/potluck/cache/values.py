"""Values as plain bytes for the pool, with no pickle. What would not come back the same is refused.

Layout: the header's length (4 bytes), the header (MessagePack), then the bulk data in the header's order.
A header is None, a bool, or a list of a tag and that tag's fields.
"""

import contextlib
import ctypes
import enum
import itertools
import math
import pathlib
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from PIL import Image, ImagePalette

from potluck.cache import objects

_LENGTH = struct.Struct("<I")
_DEEPEST = 32
# A strided view comes back with its gaps, so they are bounded.
_GAP_FACTOR, _GAP_ALLOWANCE = 256, 1 << 20
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict)}
_PATHS = {kind.__name__: kind for kind in (type(pathlib.Path()), pathlib.PurePosixPath)}
_TORCH_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
# The tags of mutable values, besides lists and sets.
_MUTABLE = {"bytearray", "ints", "mapping", "array", "tensor", "image", "object"}
_IMAGE_FIELDS = {*vars(Image.new("L", (1, 1))), "_im", "_exif", "palette", "readonly", "_readonly"}

_ALIASED = "it shares memory with the call's arguments or state; return a copy"

Header = Any
Shape = Sequence[int]


class Unshareable(Exception):
    """A value or call that can't be shared. The message is a clause that can follow "not shared:"."""


def encode(value: object, known: Sequence[Any] = (), buffers: Iterable[Any] = ()) -> list[bytes | memoryview]:
    """Return the value as parts to store back to back. They may refer to its memory, so use them at once.

    `known` lists objects that `decode` is given too, or their equals. The value may use those that are
    classes, and hold any one's `id`, as MONAI's do. It must share no memory with them or with `buffers`.
    """
    writer = _Writer(known)
    header = msgspec.msgpack.encode(writer.write(value))
    writer.check_no_overlap([extent(buffer) for buffer in buffers])
    return [_LENGTH.pack(len(header)) + header, *writer.bulk]


def decode(data: memoryview, known: Sequence[Any] = ()) -> Any:
    """Return a private copy, writable where the original was. Raises `ValueError` for foreign data."""
    reader = _Reader(data.cast("B"), known)
    try:
        (length,) = _LENGTH.unpack(reader.take(_LENGTH.size))
        value = reader.read(msgspec.msgpack.decode(reader.take(length)))
    except (msgspec.DecodeError, struct.error, LookupError, TypeError, RuntimeError, OverflowError) as error:
        raise ValueError(f"not an encoded value: {error}") from None
    if reader.rest:
        raise ValueError(f"not an encoded value: {len(reader.rest)} bytes are left over")
    return value


def extent(value: "np.ndarray[Any, Any] | torch.Tensor") -> tuple[int, int]:
    """Return the addresses between which the elements lie."""
    if isinstance(value, np.ndarray):
        address, strides, itemsize = value.__array_interface__["data"][0], value.strides, value.itemsize
    else:
        address, itemsize = value.data_ptr(), value.element_size()
        strides = tuple(stride * itemsize for stride in value.stride())
    low, high = _byte_range(value.shape, strides, itemsize)
    return address + low, address + high


def _byte_range(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    if 0 in shape:
        return 0, 0
    steps = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0) + itemsize


def _is_compact_enough(shape: Shape, strides: Shape, itemsize: int) -> bool:
    low, high = _byte_range(shape, strides, itemsize)
    return high - low <= _GAP_FACTOR * math.prod(shape) * itemsize + _GAP_ALLOWANCE


def _raw_elements(owner: object, address: int, shape: Shape, strides: Shape, itemsize: int) -> Any:
    """View memory as untyped elements, in memory order. `Tensor.numpy` would make a tensor unresizable."""
    low, high = _byte_range(shape, strides, itemsize)
    if low == high:
        return np.empty(0, np.uint8)
    memory: Any = (ctypes.c_char * (high - low)).from_address(address + low)
    memory.owner = owner
    dtype = f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}"
    axes = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    return np.ndarray(tuple(shape), dtype, memory, -low, tuple(strides)).transpose(axes)


def _dtype_name(dtype: "np.dtype[Any]") -> str:
    if dtype.kind not in "biufcmMSU" or dtype.char in "gG" or dtype.metadata or dtype.isbuiltin == 2:
        raise Unshareable(f"it holds NumPy data of type {dtype}")
    return dtype.byteorder + dtype.char if dtype.kind in "iu" else dtype.str  # `str` confuses l with q.


def _named_dtype(name: str) -> "np.dtype[Any]":
    dtype = np.dtype(name)
    if dtype.kind not in "biufcmMSU":
        raise ValueError(f"not an encoded value: it names the type {dtype}")
    return dtype


class _Writer:
    """Builds the header of one value, and collects its bulk data."""

    def __init__(self, known: Sequence[Any]) -> None:
        self._known = {id(thing): position for position, thing in enumerate(known)}
        self.bulk: list[bytes | memoryview] = []
        self._extents: list[tuple[int, int]] = []
        self._mutable: dict[int, tuple[int, object]] = {}  # Holds the objects, so that no id is used again.
        self._borrowing = False  # Whether an image's pixels lie in another object's memory.
        self._depth = 0

    def write(self, value: Any) -> Header:
        if value is None or type(value) is bool:
            return value
        if self._depth > _DEEPEST:
            raise Unshareable("it is nested too deeply")
        if earlier := self._mutable.get(id(value)):
            return ["again", earlier[0]]
        self._depth += 1
        header = self._write(value, type(value))
        self._depth -= 1
        if header[0] in _MUTABLE or (header[0] == "sequence" and type(value) in (list, set)):
            if id(value) in self._known:
                raise Unshareable(_ALIASED)
            self._mutable[id(value)] = len(self._mutable), value
        return header

    def check_no_overlap(self, others: list[tuple[int, int]]) -> None:
        extents = sorted(self._extents)
        overlap = any(second[0] < first[1] for first, second in itertools.pairwise(extents))
        if overlap or (self._borrowing and extents):
            raise Unshareable("its parts share memory")
        if any(self._borrowing or any(a < end and start < b for a, b in extents) for start, end in others):
            raise Unshareable(_ALIASED)

    def _write(self, value: Any, kind: type) -> Header:
        if kind is int:
            return ["id", self._known[value]] if value in self._known else ["int", hex(value)]
        if kind is float or kind is complex:
            return [kind.__name__, struct.pack("<dd", value.real, value.imag)]
        if kind is str:
            return ["str", value.encode(errors="surrogatepass")]
        if kind is bytes:
            return ["bytes", self._add(value)]
        if kind is bytearray:
            return ["bytearray", self._add(bytes(value))]
        if kind is np.ndarray:
            return self._array(value)
        if kind is torch.Tensor:
            return self._tensor(value)
        if kind is Image.Image:
            return self._image(value)
        if isinstance(value, np.generic) and kind is value.dtype.type:
            return ["scalar", _dtype_name(np.asarray(value).dtype), np.asarray(value).tobytes()]
        if _PATHS.get(kind.__name__) is kind:
            return ["path", kind.__name__, self.write(str(value))]
        if _SEQUENCES.get(kind.__name__) is kind:
            return self._sequence(value)
        if _MAPPINGS.get(kind.__name__) is kind and not getattr(value, "__dict__", None):
            pairs = [[self.write(key), self.write(item)] for key, item in value.items()]
            return ["mapping", kind.__name__, pairs]
        name = self._known.get(id(kind), objects.name_of(kind))
        if name is None or (state := objects.state_of(value)) is None:
            raise Unshareable(f"it holds a {kind.__module__}.{kind.__qualname__}")
        return ["constant" if isinstance(value, enum.Enum | tuple) else "object", name, self.write(state)]

    def _add(self, data: bytes | memoryview) -> int:
        if len(data):
            self.bulk.append(data)
        return len(data)

    def _sequence(self, value: Any) -> Header:
        items = list(value)
        if isinstance(value, set | frozenset):
            if any(isinstance(item, str | bytes) for item in items):
                items.sort(key=repr)  # Their order differs from one process to the next in any case.
            elif any(a is not b for a, b in zip(type(value)(items), items, strict=True)):
                raise Unshareable("it holds a set whose order would change")
        elif type(value) is list and all(type(item) is int and -(2**63) <= item < 2**63 for item in items):
            return ["ints", items]  # Token numbers, typically, and there are many.
        return ["sequence", type(value).__name__, [self.write(item) for item in items]]

    def _strided(self, value: Any, address: int, strides: Shape, itemsize: int) -> None:
        if not _is_compact_enough(value.shape, strides, itemsize):
            raise Unshareable("it is a thin slice of a large array; copy it")
        low, high = _byte_range(value.shape, strides, itemsize)
        if low < high:
            self._extents.append((address + low, address + high))
            packed = np.ascontiguousarray(_raw_elements(value, address, value.shape, strides, itemsize))
            self._add(packed.reshape(-1).view(np.uint8).data)

    def _array(self, array: Any) -> Header:
        dtype = _dtype_name(array.dtype)
        self._strided(array, array.__array_interface__["data"][0], array.strides, array.itemsize)
        return ["array", dtype, array.shape, array.strides, array.flags.writeable]

    def _tensor(self, tensor: Any) -> Header:
        if tensor.requires_grad:
            raise Unshareable("it holds a tensor that requires grad")
        lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Unshareable("it holds a tensor that is not a dense one on the CPU")
        if lazy or vars(tensor) or any(getattr(tensor, "names", ())):
            raise Unshareable("it holds a tensor with attributes, names or a pending conjugation")
        itemsize = tensor.element_size()
        self._strided(tensor, tensor.data_ptr(), [stride * itemsize for stride in tensor.stride()], itemsize)
        return ["tensor", str(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.is_inference()]

    def _image(self, image: Any) -> Header:
        if not vars(image).keys() <= _IMAGE_FIELDS or getattr(image, "_exif", None) is not None:
            raise Unshareable("it holds an image with attributes or parsed EXIF data")
        size = self._add(image.tobytes())
        if image.mode == "1" and any(image.histogram()[1:255]):
            raise Unshareable("it holds a one-bit image with levels other than 0 and 255")
        self._borrowing |= bool(image.readonly)
        return ["image", image.mode, image.size, size, self.write(image.info), *self._palettes(image)]

    def _palettes(self, image: Any) -> Header:
        """Describe both palettes: Pillow keeps one in Python and one with the pixels, and they may differ."""
        outer, inner = image.palette, None
        if outer is not None:
            outer = [outer.mode, outer.rawmode, self.write(outer.palette)]
        if image.mode in ("P", "PA"):
            mode = image.im.getpalettemode()
            inner = [mode, image.im.getpalette(mode, mode)]
        return outer, inner


class _Reader:
    def __init__(self, data: memoryview, known: Sequence[Any]) -> None:
        self.rest, self.known = data, known
        self.mutable: list[Any] = []

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(rest := self.rest):
            raise ValueError(f"not an encoded value: it needs {size} bytes where {len(rest)} are left")
        self.rest = rest[size:]
        return rest[:size]

    def read(self, header: Header) -> Any:
        if header is None or type(header) is bool:
            return header
        tag, *fields = header
        value = _READERS[tag](self, *fields)
        if tag in _MUTABLE or (tag == "sequence" and type(value) in (list, set)):
            self.mutable.append(value)
        return value

    def instance(self, name: int | str, state: Header) -> Any:
        kind = self.known[name] if isinstance(name, int) else objects.named(name)
        return objects.rebuilt(kind, self.read(state))

    def _packed(self, shape: Shape, strides: Shape, itemsize: int) -> memoryview:
        if min(shape, default=0) < 0 or not _is_compact_enough(shape, strides, itemsize):
            raise ValueError(f"not an encoded value: it has the shape {shape} and the strides {strides}")
        return self.take(math.prod(shape) * itemsize)

    def array(self, name: str, shape: Shape, strides: Shape, writable: bool) -> Any:
        dtype = _named_dtype(name)
        packed = self._packed(shape, strides, dtype.itemsize)
        array = np.empty(shape, dtype)
        if array.strides == tuple(strides):  # The usual case, and a MONAI volume has dozens of small arrays.
            _fill(array.reshape(-1).view(np.uint8), packed)
        else:
            low, high = _byte_range(shape, strides, dtype.itemsize)
            array = np.ndarray(shape, dtype, np.empty(max(high - low, 1), np.uint8).data, -low, strides)
            address = array.__array_interface__["data"][0]
            _fill(_raw_elements(array, address, shape, strides, dtype.itemsize), packed)
        array.flags.writeable = writable
        return array

    def tensor(self, name: str, shape: Shape, steps: Shape, inference: bool) -> Any:
        dtype = _TORCH_DTYPES[name]
        strides = [step * dtype.itemsize for step in steps]
        packed = self._packed(shape, strides, dtype.itemsize)
        is_as_now = inference == torch.is_inference_mode_enabled()
        with contextlib.nullcontext() if is_as_now else torch.inference_mode(inference):
            tensor = torch.empty_strided(shape, steps, dtype=dtype, device="cpu")
        _fill(_raw_elements(tensor, tensor.data_ptr(), shape, strides, dtype.itemsize), packed)
        return tensor

    def image(self, mode: str, size: Shape, length: int, info: Header, outer: Any, inner: Any) -> Any:
        width, height = size
        if width * height > 8 * length:
            raise ValueError(f"not an encoded value: {length} bytes can't hold {width} by {height} pixels")
        image: Any = Image.frombytes(mode, (width, height), self.take(length))
        image.info, image.palette = self.read(info), None
        if outer is not None:
            image.palette = ImagePalette.ImagePalette(outer[0], self.read(outer[2]))
            image.palette.rawmode = outer[1]
        if inner is not None:
            image.im.putpalette(inner[0], inner[0], inner[1])
        return image


def _fill(elements: Any, packed: memoryview) -> None:
    if len(packed):
        elements[...] = np.frombuffer(packed, elements.dtype).reshape(elements.shape)


_READERS: dict[str, Callable[..., Any]] = {
    "int": lambda reader, digits: int(digits, 16),
    "id": lambda reader, position: id(reader.known[position]),
    "again": lambda reader, position: reader.mutable[position],
    "object": _Reader.instance,
    "constant": _Reader.instance,
    "ints": lambda reader, items: list(items),
    "float": lambda reader, data: struct.unpack("<dd", data)[0],
    "complex": lambda reader, data: complex(*struct.unpack("<dd", data)),
    "str": lambda reader, data: str(data, errors="surrogatepass"),
    "bytes": lambda reader, size: bytes(reader.take(size)),
    "bytearray": lambda reader, size: bytearray(reader.take(size)),
    "scalar": lambda reader, name, data: np.ndarray((), _named_dtype(name), bytearray(data))[()],
    "path": lambda reader, kind, text: _PATHS[kind](reader.read(text)),
    "sequence": lambda reader, kind, items: _SEQUENCES[kind]([reader.read(item) for item in items]),
    "mapping": lambda reader, kind, pairs: _MAPPINGS[kind](
        (reader.read(k), reader.read(v)) for k, v in pairs
    ),
    "array": _Reader.array,
    "tensor": _Reader.tensor,
    "image": _Reader.image,
}
