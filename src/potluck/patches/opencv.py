"""The patches of `cv2.imread` and `cv2.imdecode`."""

import os
from collections.abc import Callable
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from potluck.ahead.opens import current, from_memory
from potluck.cache import arrays
from potluck.context.fetch import Fetch
from potluck.context.file_names import path_of
from potluck.decode import media
from potluck.decode.arrays import UNUSUAL, Decoder, DecoderCall, as_file, build_of
from potluck.decode.opencv_jpeg import OpenCvJpeg
from potluck.patches import stand_ins

EXAMPLES: dict[str, Callable[[Any, str], Any]] = {
    "imread": lambda cv2, path: cv2.imread(path),
    "imread unchanged": lambda cv2, path: cv2.imread(Path(path), flags=cv2.IMREAD_UNCHANGED),
    "imread halved": lambda cv2, path: cv2.imread(path, cv2.IMREAD_REDUCED_GRAYSCALE_2),
    "imdecode": lambda cv2, path: cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR),
    "imdecode unturned": lambda cv2, path: cv2.imdecode(
        buf=np.fromfile(path, np.uint8), flags=cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    ),
}


def install(cv2: Any) -> bool:
    if not all(type(vars(cv2).get(name)) is BuiltinFunctionType for name in ("imread", "imdecode")):
        return False
    handlers = _Handlers(cv2)
    stand_ins.replace_compiled(cv2, "imread", handlers.imread)
    stand_ins.replace_compiled(cv2, "imdecode", handlers.imdecode)
    return True


class _Handlers:
    def __init__(self, cv2: Any) -> None:
        limits = sorted(item for item in os.environ.items() if item[0].startswith("OPENCV_"))
        build = build_of(cv2, cv2.__version__, cv2.getBuildInformation(), limits)
        self._cv2, self._takes_paths = cv2, _takes_paths(cv2)
        self._limits_sizes = any(name.startswith("OPENCV_IO_MAX_") for name, _ in limits)
        self._jpeg_decoders: dict[tuple[str, object], OpenCvJpeg] = {}  # By function and flags.
        storage = (media.image_refusal, media.is_whole_image, arrays.pack_array, _unpack)
        self._files, self._buffers = (
            Decoder(name, build, *storage, needs_pool=False) for name in ("cv2.imread", "cv2.imdecode")
        )

    def imread(self, fetch: Fetch, imread: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = args[0] if args else kwargs.get("filename")
        fetch.report_open(given)
        if current.sample and self._flags_of(args, kwargs):
            imread = from_memory(imread, given)
        if not self._files.should_inspect(fetch):
            return imread(*args, **kwargs)
        path, flags = path_of(given), self._flags_of(args, kwargs)
        if path is None or flags is None or not (type(given) is str or self._takes_paths):
            self._files.leave(fetch, UNUSUAL)
            return imread(*args, **kwargs)

        def decode(content: bytes) -> Any:
            return as_file(content, lambda copy: imread(copy, flags[0]))

        return self._call(fetch, self._files, flags, lambda: imread(*args, **kwargs), decode).of_path(path)

    def imdecode(self, fetch: Fetch, imdecode: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._buffers.should_inspect(fetch):
            return imdecode(*args, **kwargs)
        bound = stand_ins.bind(("buf", "flags"), args, kwargs) or {}
        if (flags := self._key_of(bound.get("flags"))) is None or not _is_bytes(bound.get("buf")):
            self._buffers.leave(fetch, UNUSUAL)
            return imdecode(*args, **kwargs)

        def decode(content: bytes) -> Any:
            return imdecode(np.frombuffer(content, np.uint8), flags[0])

        call = self._call(fetch, self._buffers, flags, lambda: imdecode(*args, **kwargs), decode)
        return call.of_buffer(bound["buf"].data.cast("B"))

    def _call(self, fetch: Fetch, decoder: Decoder, flags: object, own: Any, decode: Any) -> DecoderCall:
        if self._limits_sizes:
            return DecoderCall(fetch, decoder, flags, own, decode)
        quick = self._jpeg_decoders.setdefault((decoder.name, flags), OpenCvJpeg(self._cv2, decode))
        return DecoderCall(fetch, decoder, flags, own, decode, quick.decode)

    def _flags_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, bool] | None:
        bound = stand_ins.bind(("filename", "flags"), args, kwargs)
        return None if bound is None else self._key_of(bound.get("flags", self._cv2.IMREAD_COLOR))

    def _key_of(self, flags: object) -> tuple[int, bool] | None:
        """Return what decides the result, or None for GDAL, which also reads neighbouring files."""
        if type(flags) is not int or (flags != -1 and flags & self._cv2.IMREAD_LOAD_GDAL):
            return None
        return flags, self._cv2.useOptimized()


def _unpack(data: memoryview) -> Any:
    return arrays.unpack_array(data)[0]


def _is_bytes(buffer: Any) -> bool:
    plain = type(buffer) is np.ndarray and buffer.dtype == np.uint8 and buffer.flags.c_contiguous
    return bool(plain and buffer.size and buffer.shape in ((buffer.size,), (buffer.size, 1)))


def _takes_paths(cv2: Any) -> bool:
    """Return whether this version takes `Path` objects as well as strings. The probe touches no file."""
    try:
        cv2.haveImageWriter(Path("probe.png"))
    except (TypeError, SystemError, cv2.error):
        return False
    return True
