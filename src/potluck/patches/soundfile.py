"""The patch of `soundfile.read`, for whole files. An excerpt seldom recurs, and costs less than a hash."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from potluck.ahead.opens import current, from_memory
from potluck.cache import arrays
from potluck.context.fetch import Fetch
from potluck.context.file_names import is_plain_file, name_of, path_of
from potluck.context.originals import is_original
from potluck.decode import media
from potluck.decode.arrays import UNUSUAL, Decoder, DecoderCall, as_file, build_of
from potluck.patches import stand_ins


def _read_open(soundfile: Any, file: Any) -> Any:
    with file:
        return soundfile.read(file, dtype="int16"), file.tell()


EXAMPLES: dict[str, Callable[[Any, str], Any]] = {
    "read": lambda soundfile, path: soundfile.read(path),
    "read in columns": lambda soundfile, path: soundfile.read(Path(path), dtype="float32", always_2d=True),
    "read a file": lambda soundfile, path: _read_open(soundfile, Path(path).open("rb")),  # noqa: SIM115
    "read bytes": lambda soundfile, path: _read_open(soundfile, io.BytesIO(Path(path).read_bytes())),
}

_NAMES = ("file", "frames", "start", "stop", "dtype", "always_2d")
_WHOLE = {"frames": -1, "start": 0, "stop": None}
_METHODS = ("__init__", "_open", "_prepare_read", "read", "seek", "_array_io")

_Result = tuple[Any, int, int | None]  # The samples, their rate, and where a file object is to be left.


def install(soundfile: Any) -> bool:
    if not is_original(vars(soundfile).get("read"), {"soundfile"}):
        return False
    stand_ins.redirect(soundfile, "read", _Handlers(soundfile).read)
    return True


class _Handlers:
    def __init__(self, soundfile: Any) -> None:
        build = build_of(soundfile, soundfile.__version__, soundfile.__libsndfile_version__)
        self._module = soundfile
        self._decoder = Decoder("soundfile.read", build, media.audio_refusal, lambda _: True, _pack, _unpack)

    def read(self, fetch: Fetch, read: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        file: Any = args[0] if args else kwargs.get("file")
        fetch.report_open(file)
        if current.sample and _options(stand_ins.bind(_NAMES, args, kwargs)) and self._is_intact():
            read = read if str(path_of(file)).lower().endswith(".raw") else from_memory(read, file)
        if not self._decoder.should_inspect(fetch):
            return read(*args, **kwargs)
        options, path = _options(stand_ins.bind(_NAMES, args, kwargs)), path_of(file)
        headerless = (name_of(file) or "").lower().endswith(".raw")
        if options is None or headerless or not (path or _is_at_start(file)) or not self._is_intact():
            self._decoder.leave(fetch, UNUSUAL)
            return read(*args, **kwargs)

        def decode(content: bytes) -> Any:
            if path:
                return as_file(content, lambda copy: (*read(copy, **options), None))
            samples, rate = read(copy := io.BytesIO(content), **options)
            return samples, rate, copy.tell()

        flags = (options, path is None)
        call = DecoderCall(fetch, self._decoder, flags, lambda: (*read(*args, **kwargs), None), decode)
        samples, rate, position = call.of_path(path) if path else _of_object(call, file)
        if position is not None:
            file.seek(position)
        return samples, rate

    def _is_intact(self) -> bool:
        methods = (getattr(self._module.SoundFile, name, None) for name in _METHODS)
        return all(is_original(method, {"soundfile"}) for method in methods)


def _options(bound: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return the options that decide the result, or None unless the whole file is asked for."""
    if bound is None:
        return None
    for name, whole in _WHOLE.items():
        if type(given := bound.get(name, whole)) is not type(whole) or given != whole:
            return None
    dtype, always_2d = bound.get("dtype", "float64"), bound.get("always_2d", False)
    plain = type(dtype) is str and type(always_2d) is bool
    return {"dtype": dtype, "always_2d": always_2d} if plain else None


def _is_at_start(file: Any) -> bool:
    plain = (type(file) is io.BytesIO and not vars(file)) or is_plain_file(file)
    return bool(plain and not file.closed and file.seekable() and file.tell() == 0)


def _of_object(call: DecoderCall, file: Any) -> Any:
    return call.of_buffer(file.getvalue()) if type(file) is io.BytesIO else call.of_descriptor(file.fileno())


def _pack(result: _Result) -> arrays.Parts | None:
    return arrays.pack_array(result[0], result[1:])


def _unpack(data: memoryview) -> _Result:
    samples, (rate, position) = arrays.unpack_array(data)
    return samples, rate, position
