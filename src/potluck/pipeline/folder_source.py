"""The fast path from a sealed `ImageFolder`'s JPEG file to its sample.

No user code sees such an image, so no Pillow object carries its pixels, and a file that the pool knows is not
parsed. Anything unusual, and each run that is to be timed, is left to the dataset's own `__getitem__`.
"""

import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from potluck.cache import front
from potluck.cache.files import File
from potluck.cache.front import Lookup, derived_key
from potluck.context.fetch import Fetch
from potluck.context.store import Held, Store
from potluck.decode import formats
from potluck.decode.deferred import DeferredDecodes
from potluck.decode.images import packed_pixels
from potluck.decode.jpeg import choice
from potluck.decode.postponed import PartialDecode
from potluck.decode.record import NOTE_ROOM, DecodeRecord, FileNote, Header, plain_header, settings_digest
from potluck.pipeline import node_values
from potluck.pipeline.cached_run import prefix_of
from potluck.pipeline.prefix import CachePoint
from potluck.pipeline.state import PipelineState
from potluck.protocol.chains import DECODE, Plan
from potluck.transforms.engine.chain import Examined
from potluck.transforms.engine.compiled_chain import CompiledChain
from potluck.transforms.engine.pending import StepSpec
from potluck.transforms.views.view import Pixels, View

_MODE, _CHANNELS = "RGB", 3
_JPEG = formats.FORMATS[JpegImageFile]
_LONGEST_FILE = 32 << 20
_SECONDS_PER_FILE_BYTE = 1e-8
_OTHER_FORMATS = (".png", ".webp", ".bmp", ".ppm", ".pgm", ".tif", ".tiff")  # Not worth opening here.


class _Node(NamedTuple):
    point: CachePoint
    steps: int  # How many steps lead to the node.
    compiled: CompiledChain  # The steps after it.
    published: bool  # Whether this job publishes it.
    last_draws: bool  # Whether no later step draws.


def sample_maker_for(folder: Any, fetch: Fetch) -> Callable[[Any], Any]:
    """Return a function that makes the folder's sample from a path, or declines with None."""
    module = sys.modules["torchvision.datasets.folder"]
    by_pillow = folder.loader is module.pil_loader or (
        folder.loader is module.default_loader and sys.modules["torchvision"].get_image_backend() == "PIL"
    )
    chain = fetch.layers[PipelineState].sealed_chains.get(id(folder.transform))
    steps = chain.known if chain else []
    # A folder source always uses the kernel. Only a step that passed its check shows that it works.
    trusted = any(isinstance(verdict, StepSpec) for _, verdict in steps)
    if not (by_pillow and trusted and fetch.store):
        return lambda _: None
    return FolderSource(steps, fetch, fetch.store).make


class FolderSource:
    """Makes the samples of one `ImageFolder` for one batch."""

    def __init__(self, steps: list[Examined], fetch: Fetch, store: Store) -> None:
        self._steps, self._fetch, self._store = steps, fetch, store
        self._slot, self._deferred = fetch.layers[PipelineState].slot, fetch.layers[DeferredDecodes]
        self._purpose = formats.note_purpose(_JPEG)
        self._most_pixels = math.inf if Image.MAX_IMAGE_PIXELS is None else Image.MAX_IMAGE_PIXELS
        self._whole = CompiledChain(steps, _MODE, packed_pixels, fetch.counters)
        self._plan = Plan()
        self._nodes: list[_Node] = []  # The latest first.
        self._to_publish: list[_Node] = []

    def make(self, path: Any) -> Any:
        """Return the file's sample, or None if the dataset must make it. Then nothing has been drawn."""
        if str(path).lower().endswith(_OTHER_FORMATS) or not self._fetch.profiler.may_skip_run():
            return None
        try:
            fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
        except (OSError, TypeError, ValueError):  # The dataset's code meets the same fault, and raises it.
            return None
        try:
            if (sample := self._from_file(fd)) is not None:
                self._fetch.profiler.start_run()
            return sample
        finally:
            os.close(fd)

    def _from_file(self, fd: int) -> Any:
        try:
            if (file := File(fd)).size > _LONGEST_FILE:
                return None
            name = derived_key(file.identity(), self._purpose)
        except OSError:
            return None
        self._deferred.release_unused()
        if self._store.plan is not self._plan:
            self._follow(self._store.plan)
        draws = node_values.generator_digest() if self._nodes and self._nodes[0].point.random else b""
        # Claiming the note saves other workers from reading and parsing the file.
        cost_s = file.size * _SECONDS_PER_FILE_BYTE
        lookup = Lookup(self._store, self._fetch.counters, name, None, NOTE_ROOM, cost_s)
        found = front.get_or_compute(lookup, FileNote.of, lambda: self._from_content(file, name, draws))
        return self._from_note(found, file, draws) if lookup.found else found

    def _from_note(self, note: FileNote, file: File, draws: bytes) -> Any:
        if (header := note.header) is None or not self._allows(header):
            return None
        self._fetch.report_decode(note.key)
        lookup = Lookup(self._store, self._fetch.counters, note.key, DECODE)
        if (sample := self._from_nodes(lookup, header, draws)) is not None:
            return sample
        sample = front.get(lookup, lambda held: self._from_pixels(header, held))
        return sample if lookup.found else self._from_content(file, None, draws)

    def _from_pixels(self, header: Header, held: Held) -> Any:
        """Run the whole chain on pooled pixels. Decline if a node is due, which `cached_run` claims."""
        return None if self._to_publish else self._whole.run(header.size, held.data, self._slot)

    def _from_nodes(self, decode: Lookup, header: Header, draws: bytes) -> Any:
        for node in self._nodes:
            lookup = self._lookup(node, decode.key + header.info_names, draws)
            if (sample := front.get(lookup, functools.partial(self._from_node, node))) is not None:
                decode.count_hit()
                return sample
            if lookup.found or node.published:
                break
        return None

    def _lookup(self, node: _Node, origin: bytes, draws: bytes) -> Lookup:
        key = node_values.key_of(node.point, draws, origin)
        return Lookup(self._store, self._fetch.counters, key, node.point.node, is_step=True)

    def _from_node(self, node: _Node, held: Held) -> Any:
        if (stored := node_values.read(held.data)).mode != _MODE:
            return None
        if not (node.last_draws and self._fetch.reseeds):
            stored.restore_generator()
        return node.compiled.run(stored.size, stored.body, self._slot)

    def _from_content(self, file: File, name: bytes | None, draws: bytes) -> Any:
        """Read and parse the file, and make its sample. `name` is the key of its note, if it has none yet."""
        try:
            if not self._has_simple_plan() or choice.may_warn(content := file.read()):
                return None  # The dataset's code would give the warning again.
        except OSError:
            return None
        image = formats.open_jpeg(content)
        if image is None or (header := plain_header(image)) is None or not self._allows(header):
            return None
        settings, size = formats.decode_settings(image, _JPEG), image.width * image.height * _CHANNELS
        self._fetch.report_decode(key := derived_key(file.digest(), settings))
        cost_s = size * _JPEG.seconds_per_byte
        record = DecodeRecord(self._store, self._fetch.counters, key, size, cost_s, noted=name is None)
        record.file_note = (name, FileNote(key, settings_digest(settings), b"", header)) if name else None

        def use(held: Held) -> Any:
            record.publish_file_note()
            return self._from_pixels(header, held)

        def decode() -> Any:
            if record.found:
                return None
            # Whoever held the claim may have published a node.
            if (sample := self._from_nodes(record, header, draws)) is not None:
                record.node_is_pooled()
                return sample
            return self._from_decode(record, header, image, content, draws)

        return front.get_or_compute(record, use, decode)

    def _from_decode(
        self, record: DecodeRecord, header: Header, image: Any, content: bytes, draws: bytes
    ) -> Any:
        pixels: Pixels
        if not record.wants_pixels() and (later := PartialDecode.of(image, content, self._fetch.history)):
            pixels, whole = later.part, later.whole
        elif (decoded := choice.decode(image, content)) is not None:
            pixels, whole = decoded, lambda: decoded
        else:
            return None
        self._fetch.counters.decoded += 1
        record.offer(whole)
        calls = {
            node.steps: functools.partial(self._publish, node, record, record.key + header.info_names, draws)
            for node in self._to_publish
        }
        try:
            sample = self._whole.run(header.size, pixels, self._slot, calls)
            record.needed(whole)
            return sample
        finally:
            record.drop()

    def _publish(self, node: _Node, record: DecodeRecord, origin: bytes, draws: bytes, view: View) -> None:
        if not view.is_by_kernels:
            return
        lookup, size = self._lookup(node, origin, draws), (view.width, view.height)
        head = node_values.head_of_pixels(node.point, _MODE, size, view.keeps_info)
        lookup.size = len(head) + size[0] * size[1] * _CHANNELS + NOTE_ROOM
        if lookup.has_room():
            lookup.publish(head, view.materialise())
            record.node_is_pooled()
        record.drop()  # Without room for the node, the larger decode shouldn't take its place.

    def _allows(self, header: Header) -> bool:
        return header.size[0] * header.size[1] <= self._most_pixels

    def _has_simple_plan(self) -> bool:
        """Return whether the plan has at most one node, and kernels alone can compute it if it is due."""
        return len(self._nodes) <= 1 and all(node.steps <= self._whole.op_count for node in self._to_publish)

    def _follow(self, plan: Plan) -> None:
        self._plan, self._nodes, fetch = plan, [], self._fetch
        state = fetch.layers[PipelineState]
        points = prefix_of(self._steps, state, sealed=True)[0].points if plan.look_up else []
        for done, point in enumerate(points, 1):
            if point.node in plan.look_up and (fetch.shares_draws or not point.random):
                compiled = CompiledChain(self._steps[done:], _MODE, packed_pixels, fetch.counters)
                last_draws = len(points) == len(self._steps) and not any(p.draws for p in points[done:])
                self._nodes.insert(0, _Node(point, done, compiled, point.node in plan.publish, last_draws))
        self._to_publish = [node for node in self._nodes if node.published]
