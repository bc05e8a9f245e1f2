"""The patch of `ImageFolder`'s loader: in a sealed dataset, a file that the pool knows is not even parsed.

No user code sees such an image, so it needs its size and pixels, and only the names of its `info`.
"""

import functools
import os
from types import ModuleType
from typing import Any

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from potluck.seams.entry import Entry, FileNote
from potluck.seams.fetch import Fetch, current
from potluck.seams.formats import FORMATS, note_purpose
from potluck.seams.reuse import LaterDecode, reused
from potluck.steps.files import SettledFile
from potluck.steps.originals import is_original
from potluck.steps.store import Store


def install(module: ModuleType) -> bool:
    original = module.pil_loader
    if not is_original(original):
        return False

    @functools.wraps(original)
    def pil_loader(path: Any) -> Any:
        fetch = current.fetch
        image = _recall(path, fetch) if fetch is not None and fetch.skips_headers else None
        return original(path) if image is None else image

    vars(module)["pil_loader"] = pil_loader
    return True


def _recall(path: Any, fetch: Fetch) -> Image.Image | None:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
    except (OSError, TypeError, ValueError):  # The original meets the same fault, and raises it.
        return None
    try:
        file = SettledFile.of(fd)
        return _from_note(file, path, fetch, fetch.store) if file and fetch.store else None
    except OSError:
        return None
    finally:
        os.close(fd)


def _from_note(file: SettledFile, path: Any, fetch: Fetch, store: Store) -> Image.Image | None:
    note = FileNote.find(store, file.name(note_purpose(FORMATS[JpegImageFile])))
    if note is None or (header := note.header) is None:
        return None
    if (limit := Image.MAX_IMAGE_PIXELS) is not None and header.size[0] * header.size[1] > limit:
        return None
    fetch.tidy()
    held = store.find(note.key)
    if held is None and not store.plan.look_up:
        return None
    source = held or LaterDecode(file.kept_open().read, path)
    image = Image.Image()
    image._mode, image._size, image.info = header.mode, header.size, dict.fromkeys(header.info_names)
    reused(fetch, Entry(store, note.key, vouched=True), header.mode, header.size, source).give_to(image)
    return image if header.mode == "RGB" else image.convert("RGB")
