"""The patch of `ImageFolder`: in a sealed dataset, pixels that the pool holds go straight to the kernels.

No user code sees such an image, so its file is not parsed and no Pillow object is made. Whatever isn't simply
found takes the usual way, which does all the claiming, publishing and timing.
"""

import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from potluck.protocol.survey import Plan
from potluck.seams.entry import FileNote
from potluck.seams.fetch import Fetch, current
from potluck.seams.formats import FORMATS, note_purpose
from potluck.seams.nodes import route_of
from potluck.seams.pillow import packed_pixels
from potluck.steps import kernels, records
from potluck.steps.chain import Examined
from potluck.steps.files import SettledFile
from potluck.steps.originals import is_original
from potluck.steps.route import Stop
from potluck.steps.store import Store
from potluck.steps.tail import Tail

_MODE = "RGB"


def install(cls: Any) -> bool:
    original = cls.__getitem__
    if not is_original(original):
        return False

    @functools.wraps(original)
    def patched(self: Any, index: Any) -> Any:
        if (fetch := current.fetch) is None or not fetch.skips_headers:
            return original(self, index)
        if (shortcut := fetch.shortcuts.get(id(self))) is None:
            shortcut = fetch.shortcuts[id(self)] = _shortcut_for(self, fetch)
        path, target = self.samples[index]
        fetch.last_file = path if type(path) is str else None
        return original(self, index) if (sample := shortcut(path)) is None else (sample, target)

    cls.__getitem__ = patched
    return True


def _shortcut_for(folder: Any, fetch: Fetch) -> Callable[[Any], Any]:
    module = sys.modules["torchvision.datasets.folder"]
    by_pillow = folder.loader is module.pil_loader or (
        folder.loader is module.default_loader and sys.modules["torchvision"].get_image_backend() == "PIL"
    )
    steps = fetch.sealed_chains.get(id(folder.transform))
    if not (by_pillow and steps and fetch.store) or kernels.unavailable():
        return lambda _: None
    return _Shortcut(steps, fetch, fetch.store).make


class _Node(NamedTuple):
    stop: Stop
    tail: Tail
    published: bool  # By this job, which must therefore go the usual way if the pool lacks it.
    last_draws: bool  # Whether no later step draws.


class _Shortcut:
    """For one batch."""

    def __init__(self, steps: list[Examined], fetch: Fetch, store: Store) -> None:
        self._steps, self._fetch, self._store = steps, fetch, store
        self._purpose = note_purpose(FORMATS[JpegImageFile])
        self._most_pixels = math.inf if Image.MAX_IMAGE_PIXELS is None else Image.MAX_IMAGE_PIXELS
        self._whole = Tail(steps, _MODE, packed_pixels, fetch.tally)
        self._plan = Plan()
        self._nodes: list[_Node] = []  # The latest first.

    def make(self, path: Any) -> Any:
        """The sample; or None, and nothing has been drawn."""
        fetch = self._fetch
        if not fetch.surveyor.lets_pass() or (note := self._note_of(path)) is None:
            return None
        if (header := note.header) is None or header.size[0] * header.size[1] > self._most_pixels:
            return None
        fetch.tidy()
        if (sample := self._from_pool(note.key, header.info_names, header.size)) is not None:
            fetch.surveyor.meter()
            fetch.count_reuse(note.key)
        return sample

    def _note_of(self, path: Any) -> FileNote | None:
        try:
            fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
        except (OSError, TypeError, ValueError):  # The usual way meets the same fault, and raises it.
            return None
        try:
            file = SettledFile.of(fd)
            return FileNote.find(self._store, file.name(self._purpose)) if file else None
        except OSError:
            return None
        finally:
            os.close(fd)

    def _from_pool(self, key: bytes, info_names: bytes, size: tuple[int, int]) -> Any:
        if self._store.plan is not self._plan:
            self._follow(self._store.plan)
        draws = records.draws_to_come() if self._nodes and self._nodes[0].stop.random else b""
        for node in self._nodes:
            if held := self._store.find(records.key_of(node.stop, draws, key + info_names)):
                try:
                    return self._from_node(node, records.read(held.data))
                finally:
                    held.release()
            if node.published:
                return None
        if (held := self._store.find(key)) is None:
            return None
        try:
            return self._whole.run(size, held.data, self._fetch.outlet)
        finally:
            held.release()

    def _from_node(self, node: _Node, record: records.Record) -> Any:
        if record.mode != _MODE:
            return None
        if not (node.last_draws and self._fetch.reseeds):
            record.restore_generator()
        self._fetch.tally.hits[node.stop.node] += 1
        return node.tail.run(record.size, record.body, self._fetch.outlet)

    def _follow(self, plan: Plan) -> None:
        self._plan, self._nodes, fetch = plan, [], self._fetch
        stops = route_of(self._steps, fetch, sealed=True)[0].stops if plan.look_up else []
        for done, stop in enumerate(stops, 1):
            if stop.node in plan.look_up and (fetch.shares_draws or not stop.random):
                tail = Tail(self._steps[done:], _MODE, packed_pixels, fetch.tally)
                last_draws = len(stops) == len(self._steps) and not any(later.draws for later in stops[done:])
                self._nodes.insert(0, _Node(stop, tail, stop.node in plan.publish, last_draws))
