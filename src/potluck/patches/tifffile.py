"""The patch of `tifffile.imread`, for a compressed file that is read whole and refers to no other."""

import io
import logging
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from potluck.cache import arrays
from potluck.context.fetch import Fetch
from potluck.context.file_names import path_of
from potluck.context.originals import Bypassed, is_original
from potluck.decode import media
from potluck.decode.arrays import UNREADABLE, UNUSUAL, Decoder, DecoderCall, build_of, open_regular
from potluck.patches import stand_ins

EXAMPLES: dict[str, Callable[[Any, str], Any]] = {
    "imread": lambda tifffile, path: tifffile.imread(path),
    "imread in one thread": lambda tifffile, path: tifffile.imread(Path(path), maxworkers=1),
}

_MODULE = "tifffile.tifffile"
_BYPASSED = Bypassed(
    {(_MODULE, "TiffFile"): ("__init__", "asarray"), (_MODULE, "TiffPage"): ("__init__", "asarray")},
    {"tifffile"},
)
_OTHER_FILES = ("<UUID", ":UUID ", ":UUID>", "BinaryOnly")  # How OME metadata names them.


def install(module: Any) -> bool:
    if not is_original(vars(module).get("imread"), {"tifffile"}):
        return False
    codecs = getattr(sys.modules.get("imagecodecs"), "__version__", None)
    build = build_of(module, module.__version__, codecs)
    decoder = Decoder("tifffile.imread", build, lambda *_: None, lambda _: True, _pack, _unpack)
    stand_ins.redirect(module, "imread", partial(_imread, decoder))
    return True


def _imread(decoder: Decoder, fetch: Fetch, read: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    fetch.report_open(file := args[0] if args else kwargs.get("files"))
    own = partial(read, *args, **kwargs)
    if not decoder.should_inspect(fetch):
        return own()
    bound, path = stand_ins.bind(("files", "maxworkers"), args[:1], kwargs), path_of(file) or ""
    is_one_file = path.lower().endswith((".tif", ".tiff")) and not {"*", "?"} & set(path)
    threads = (bound or {}).get("maxworkers")
    if not (bound and len(args) < 2 and is_one_file and type(threads) in (int, type(None))):
        reason = UNUSUAL
    elif not _BYPASSED.intact() or (fd := open_regular(path)) is None:
        reason = UNREADABLE
    else:
        try:
            if media.is_compressed_tiff(fd):
                logs = [*map(logging.getLogger("tifffile").isEnabledFor, (logging.WARNING, logging.ERROR))]
                return DecoderCall(fetch, decoder, logs, own, partial(_decode, threads)).of_descriptor(fd)
        finally:
            os.close(fd)
        reason = "only compressed files are shared; reading plain pixels costs no more than the pool"
    decoder.leave(fetch, reason)
    return own()


def _decode(threads: int | None, content: bytes) -> Any:
    """Return the pixels, or None if other files could matter or the library logs a complaint."""
    complaints: list[logging.LogRecord] = []
    others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}

    def hold_back(record: logging.LogRecord) -> bool:
        if threading.get_ident() in others:  # The library may start threads of its own for this file.
            return True
        complaints.append(record)
        return False

    (logger := logging.getLogger("tifffile")).filters.insert(0, hold_back)
    try:
        with sys.modules[_MODULE].TiffFile(io.BytesIO(content)) as file:
            if file.is_micromanager or any(sign in (file.ome_metadata or "") for sign in _OTHER_FILES):
                return None
            pixels = file.asarray(maxworkers=threads)
    finally:
        logger.removeFilter(hold_back)
    return None if complaints else pixels


def _pack(pixels: Any) -> arrays.Parts | None:
    """The library often returns a view of all of another array, in another shape."""
    base = pixels if pixels.base is None else pixels.base
    if type(base) is not type(pixels) or (base.dtype, base.size) != (pixels.dtype, pixels.size):
        return None
    view = None if base is pixels else (pixels.shape, pixels.strides)
    return arrays.pack_array(base, view) if pixels.flags.carray else None


def _unpack(data: memoryview) -> Any:
    base, view = arrays.unpack_array(data)
    return type(base)(view[0], base.dtype, base, 0, view[1]) if view else base
