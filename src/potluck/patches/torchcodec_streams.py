"""The patches of TorchCodec's `VideoDecoder` and `AudioDecoder`, at the functions that open their streams."""

import copy
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from potluck.cache.front import derived_key
from potluck.context.fetch import Fetch
from potluck.context.file_names import path_of
from potluck.context.interruptions import raise_if_users
from potluck.context.originals import is_original
from potluck.decode import media
from potluck.decode.arrays import UNREADABLE, UNUSUAL, Sharing, build_of
from potluck.decode.stream_sources import Content, MediaFile
from potluck.decode.streams import AudioStream, Stream
from potluck.decode.video import VideoStream, complaint_counter
from potluck.patches import stand_ins

_LIBRARY = "torchcodec._core._decoder_utils"
_PLAIN = (str, int, type(None))
_FIXED_TRANSFORMS = {
    f"{module}.{name}"
    for module in ("torchcodec.transforms._decoder_transforms", "torchvision.transforms.v2._geometry")
    for name in ("Resize", "CenterCrop")
}


class _Refused(Exception):
    """The decoder is left to the library, for the reason given."""


def install_video(module: ModuleType) -> bool:
    return _install(module, "VideoDecoder", VideoStream, media.video_refusal, _video_settings)


def install_audio(module: ModuleType) -> bool:
    return _install(module, "AudioDecoder", AudioStream, media.audio_stream_refusal, _settings)


def _install(
    module: ModuleType,
    name: str,
    kind: type[Stream],
    refusal: Callable[[bytes, int], str | None],
    settings_of: Callable[[dict[str, Any]], str],
) -> bool:
    package = sys.modules["torchcodec"]
    if not package.__version__.startswith("1.0.") or package.ffmpeg_major_version is None:
        return True  # The streams follow this version's C++ code, and use its private operators.
    if not is_original(vars(module)[kind.CREATE], {_LIBRARY}):
        return False
    versions = package.__version__, torch.__version__, module.core.get_ffmpeg_library_versions()
    sharing = Sharing(f"torchcodec.{name}", build_of(module, *versions), refusal)

    def create(fetch: Fetch, own: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if fetch.on_open is not None:  # In a shared function, the file must also explain the later reads.
            return own(*args, **kwargs)
        options = dict(kwargs)
        fetch.report_open(given := options.pop("source", None))
        if not sharing.should_inspect(fetch):
            return own(*args, **kwargs)
        try:
            settings, source = settings_of(options), _source_of(given)
            if reason := refusal(source.head, source.size):
                raise _Refused(reason)
            identity = derived_key(source.identity(), f"{sharing.name} {sharing.build} {settings}")
        except (_Refused, OSError) as error:
            raise_if_users(error)
            sharing.leave(fetch, str(error) if type(error) is _Refused else UNREADABLE)
        else:
            stream = kind(sharing, sys.modules[_LIBRARY], options, source)
            return stream.begin(fetch, identity, lambda: own(*args, **kwargs))
        return own(*args, **kwargs)

    stand_ins.replace(module, kind.CREATE, create)
    return True


def _source_of(given: object) -> Content | MediaFile:
    if type(given) is bytes:
        return Content(given)
    if (path := path_of(given)) is None or not isinstance(given, str | Path):
        raise _Refused("only a path or bytes are shared")
    return MediaFile(path)


def _settings(options: dict[str, Any]) -> str:
    """Return all that decides a stream's results, besides its file."""
    if not all(type(value) in _PLAIN for value in options.values()):
        raise _Refused(UNUSUAL)
    if os.environ.get("TORCHCODEC_FFMPEG_LOG_LEVEL", "QUIET") != "QUIET":
        raise _Refused("FFmpeg's log is switched on, and would lack the decodes that the pool spares")
    return repr(sorted(options.items()))


def _video_settings(options: dict[str, Any]) -> str:
    """Return the same for video. The transforms in `options` become a copy, which nobody can change."""
    if options["seek_mode"] != "exact":
        raise _Refused("without exact seeking, a frame may depend on how it is reached")
    if (options["device"], options["output_dtype"]) != ("cpu", "uint8"):
        raise _Refused("only uint8 frames on the CPU are shared")
    if complaint_counter() is None:
        raise _Refused("without Potluck's C extension, a damaged video would go unnoticed")
    steps = options["transforms"] or ()
    if type(steps) not in (list, tuple) or any(
        f"{type(step).__module__}.{type(step).__name__}" not in _FIXED_TRANSFORMS for step in steps
    ):
        raise _Refused("only Resize and CenterCrop are shared among a decoder's transforms")
    try:
        specification = sys.modules[_LIBRARY]._make_transform_specs(steps or None, (None, None))
    except (TypeError, ValueError):
        raise _Refused(UNUSUAL) from None
    options["transforms"] = copy.deepcopy(steps) or None
    # Both orders of dimensions are views of the same bytes.
    return _settings(options | {"transforms": specification, "dimension_order": None})
