"""The short way from a sealed dataset's JPEG file to its sample.

No user code sees such an image, so no Pillow object carries its pixels, and a file that the pool knows is not
parsed. Anything out of the ordinary, and each run that is to be timed, is left to the usual way.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from potluck.protocol.survey import Plan
from potluck.seams import formats, jpeg
from potluck.seams.entry import NOTE_ROOM, Entry, FileNote, Header, plain_header, recipe_digest
from potluck.seams.fetch import Fetch
from potluck.seams.nodes import route_of
from potluck.seams.partial import Undecoded
from potluck.seams.pillow import packed_pixels
from potluck.steps import records
from potluck.steps.chain import Examined
from potluck.steps.files import File
from potluck.steps.route import Stop
from potluck.steps.store import Held, Store, derived_key
from potluck.steps.tail import Tail
from potluck.steps.view import Pixels, View

_MODE, _CHANNELS = "RGB", 3
_JPEG = formats.FORMATS[JpegImageFile]
_LONGEST_FILE = 32 << 20
_SECONDS_PER_FILE_BYTE = 1e-8
_OTHER_FORMATS = (".png", ".webp", ".bmp", ".ppm", ".pgm", ".tif", ".tiff")  # Not worth opening here.


class _Node(NamedTuple):
    stop: Stop
    steps: int  # Up to and including its own.
    tail: Tail
    published: bool  # By this job.
    last_draws: bool  # Whether no later step draws.


class Shortcut:
    """For one batch."""

    def __init__(self, steps: list[Examined], fetch: Fetch, store: Store) -> None:
        self._steps, self._fetch, self._store = steps, fetch, store
        self._purpose = formats.note_purpose(_JPEG)
        self._most_pixels = math.inf if Image.MAX_IMAGE_PIXELS is None else Image.MAX_IMAGE_PIXELS
        self._whole = Tail(steps, _MODE, packed_pixels, fetch.tally)
        self._plan = Plan()
        self._nodes: list[_Node] = []  # The latest first.
        self._to_publish: list[_Node] = []

    def make(self, path: Any) -> Any:
        """The sample; or None, and nothing has been drawn."""
        if str(path).lower().endswith(_OTHER_FORMATS) or not self._fetch.surveyor.lets_pass():
            return None
        try:
            fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
        except (OSError, TypeError, ValueError):  # The usual way meets the same fault, and raises it.
            return None
        try:
            if (sample := self._from_file(fd)) is not None:
                self._fetch.surveyor.meter()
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
        self._fetch.tidy()
        if self._store.plan is not self._plan:
            self._follow(self._store.plan)
        draws = records.draws_to_come() if self._nodes and self._nodes[0].stop.random else b""
        try:
            # Claiming the note spares those who come meanwhile from reading and parsing the file.
            note = FileNote.of(self._store.find_or_claim(name, NOTE_ROOM, file.size * _SECONDS_PER_FILE_BYTE))
            return self._from_note(note, file, draws) if note else self._anew(file, name, draws)
        finally:
            self._store.unclaim(name)

    def _from_note(self, note: FileNote, file: File, draws: bytes) -> Any:
        if (header := note.header) is None or not self._allows(header):
            return None
        if (sample := self._from_nodes(note.key, header, draws)) is not None:
            return sample
        held = self._store.find(note.key)
        return self._from_pool(held, note.key, header) if held else self._anew(file, None, draws)

    def _from_pool(self, held: Held, key: bytes, header: Header) -> Any:
        try:
            if self._to_publish:  # The usual way claims the node.
                return None
            self._fetch.count_reuse(key)
            return self._whole.run(header.size, held.data, self._fetch.outlet)
        finally:
            held.release()

    def _from_nodes(self, key: bytes, header: Header, draws: bytes) -> Any:
        for node in self._nodes:
            if held := self._store.find(records.key_of(node.stop, draws, key + header.info_names)):
                try:
                    return self._from_record(node, records.read(held.data), key)
                finally:
                    held.release()
            if node.published:
                break
        return None

    def _from_record(self, node: _Node, record: records.Record, key: bytes) -> Any:
        if record.mode != _MODE:
            return None
        if not (node.last_draws and self._fetch.reseeds):
            record.restore_generator()
        self._fetch.count_reuse(key)
        self._fetch.tally.hits[node.stop.node] += 1
        return node.tail.run(record.size, record.body, self._fetch.outlet)

    def _anew(self, file: File, name: bytes | None, draws: bytes) -> Any:
        """`name` is that of the file's note, if it has none yet."""
        try:
            if not self._has_simple_plan() or (image := formats.open_jpeg(content := file.read())) is None:
                return None
        except OSError:
            return None
        if (header := plain_header(image)) is None or not self._allows(header):
            return None
        recipe, size = formats.recipe(image, _JPEG), image.width * image.height * _CHANNELS
        entry = Entry(self._store, derived_key(file.digest(), recipe), vouched=name is None)
        entry.file_note = (name, FileNote(entry.key, recipe_digest(recipe), b"", header)) if name else None
        room = NOTE_ROOM + (0 if self._plan.withhold_decodes else size)
        try:
            if held := self._store.find_or_claim(entry.key, room, size * _JPEG.seconds_per_byte):
                entry.publish_file_note()
                return self._from_pool(held, entry.key, header)
            # Whoever held the claim may have published a node.
            if (sample := self._from_nodes(entry.key, header, draws)) is not None:
                entry.vouch()
                return sample
            wanted = not self._plan.withhold_decodes and entry.has_room(size)
            if not wanted and (later := Undecoded.of(image, content, self._fetch.surveyor)):
                return self._from_decode(entry, header, later.part, later.whole, draws)
            pixels = jpeg.decode(image, content)
            return None if pixels is None else self._from_decode(entry, header, pixels, lambda: pixels, draws)
        finally:
            entry.unclaim()

    def _from_decode(
        self, entry: Entry, header: Header, pixels: Pixels, whole: Callable[[], memoryview], draws: bytes
    ) -> Any:
        size = header.size[0] * header.size[1] * _CHANNELS
        self._fetch.tally.decoded += 1
        self._fetch.sight(entry.key)
        entry.withheld = self._plan.withhold_decodes
        if not entry.withheld:
            entry.publish(size, whole)
        calls = {
            node.steps: functools.partial(self._publish, node, entry, entry.key + header.info_names, draws)
            for node in self._to_publish
        }
        sample = self._whole.run(header.size, pixels, self._fetch.outlet, calls)
        entry.needed(size, whole)
        return sample

    def _publish(self, node: _Node, entry: Entry, origin: bytes, draws: bytes, view: View) -> None:
        if not view.is_by_kernels:
            return
        entry.withheld = False  # Without room for the node, the larger decode shouldn't take its place.
        key, size = records.key_of(node.stop, draws, origin), (view.width, view.height)
        head = records.head_of_pixels(node.stop, _MODE, size, view.keeps_info)
        if self._store.would_take(key, len(head) + size[0] * size[1] * _CHANNELS + NOTE_ROOM):
            self._store.publish(key, head, view.carry_out())
            entry.vouch()

    def _allows(self, header: Header) -> bool:
        return header.size[0] * header.size[1] <= self._most_pixels

    def _has_simple_plan(self) -> bool:
        """Whether there is one node at most, which kernels lead to."""
        nodes = self._nodes
        return not nodes or (
            len(nodes) == 1 and (nodes[0].steps <= self._whole.moves or not nodes[0].published)
        )

    def _follow(self, plan: Plan) -> None:
        self._plan, self._nodes, fetch = plan, [], self._fetch
        stops = route_of(self._steps, fetch, sealed=True)[0].stops if plan.look_up else []
        for done, stop in enumerate(stops, 1):
            if stop.node in plan.look_up and (fetch.shares_draws or not stop.random):
                tail = Tail(self._steps[done:], _MODE, packed_pixels, fetch.tally)
                last_draws = len(stops) == len(self._steps) and not any(later.draws for later in stops[done:])
                self._nodes.insert(0, _Node(stop, done, tail, stop.node in plan.publish, last_draws))
        self._to_publish = [node for node in self._nodes if node.published]
