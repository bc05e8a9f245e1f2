"""The runner, which turns a recording into pixels.

It looks for the longest prefix that is already computed or pooled, decodes only what the rest reads, fuses
what it can, and writes the pixels where they are wanted.
"""

from potluck.cache import front
from potluck.cache.front import Lookup
from potluck.context.fetch import Fetch
from potluck.context.store import Held
from potluck.decode.record import NOTE_ROOM
from potluck.pipeline.fusion import FUSED, FUSED_MODES, Fusion
from potluck.transforms import kernels
from potluck.transforms.kernels import Box
from potluck.transforms.operations.packing import Pixels, packed, unpacked
from potluck.transforms.operations.recording import Recording
from potluck.transforms.operations.table import BLEND, FILL

_WAIT_S = 0.002  # Roughly what another worker takes to compute a node.
_NO_KERNEL = "it has no kernel for this mode or these arguments"


class Run:
    """One computation of pixels. What it returns may lie in the pool, and lasts until its `with` ends."""

    _for_step = False  # Whether the source is read in order to make a node for the pool.
    _is_own = False  # Whether nothing else has the latest pixels, so that a kernel may change them.
    _used_kernel = False
    _held: tuple[Held, ...] = ()

    def __init__(self, fetch: Fetch | None) -> None:
        """`fetch` is None in any thread but the fetch's own, which alone uses the pool and the profiler."""
        self._fetch = fetch

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        for held in self._held:
            held.release()
        if self._fetch is not None:
            self._fetch.counters.fused += self._used_kernel

    def write(self, recording: Recording, out: memoryview, planar: bool, table: memoryview | None) -> None:
        """Write the pixels to `out`, as `kernels.render` does. Without kernels, they can only be copied."""
        pixels, fusion = self._up_to_last_fusion(recording, [])
        if fusion is None and (planar or table):
            fusion = Fusion(recording.mode, recording.size)
        if fusion is None:
            out[:] = packed(pixels)
        else:
            self._used_kernel = True
            fusion.render(packed(pixels), out, planar, table)

    def pixels(self, recording: Recording) -> Pixels:
        """Return read-only pixels."""
        return self._fuse(*self._up_to_last_fusion(recording, []))

    def keep(self, recording: Recording) -> Pixels:
        """Return read-only pixels, and have the recording keep them unless they are its source's."""
        pixels = self.pixels(recording)
        if recording.parent is not None:
            recording.keep(packed(pixels) if self._is_own else self._copy(pixels))
        return pixels

    def _up_to_last_fusion(self, recording: Recording, rest: list[Recording]) -> tuple[Pixels, Fusion | None]:
        """Run the recording and then `rest`, last item first, apart from any fused operations at the end."""
        pixels = self._find(recording, rest)
        while pixels is None and recording.parent is not None:
            rest.append(recording)
            pixels = self._find(recording := recording.parent, rest)
        fusion = self._gather(recording, rest)
        if pixels is None:
            pixels = self._read_source(recording, fusion.region() if fusion else None)
        self._is_own = False
        while rest:
            pixels = self._fuse(pixels, fusion)
            if (fusion := self._gather(rest[-1].parent, rest)) is None:
                pixels = self._apply(recording := rest.pop(), pixels)
                fusion = self._gather(recording, rest)
        return pixels, fusion

    def _gather(self, start: Recording | None, rest: list[Recording]) -> Fusion | None:
        """Take the operations that one kernel call can do off `rest`."""
        assert start is not None
        if not (rest and rest[-1].operation in FUSED and start.mode in FUSED_MODES) or kernels.unavailable():
            return None
        fusion = Fusion(start.mode, start.size)
        while rest and fusion.add(rest[-1]):
            rest.pop().was_run = True
        return None if fusion.is_empty else fusion

    def _fuse(self, pixels: Pixels, fusion: Fusion | None) -> Pixels:
        if fusion is None:
            return pixels
        self._is_own = self._used_kernel = True
        return fusion.render(packed(pixels), None)

    def _apply(self, recording: Recording, pixels: Pixels) -> Pixels:
        """Run the recording's last operation on its parent's pixels, with its kernel or else with Pillow."""
        operation, arguments, parent = recording.operation, recording.arguments, recording.parent
        assert operation is not None
        assert parent is not None
        is_own, shape = self._is_own, parent.shape
        if operation is BLEND:
            arguments = (packed(self.pixels(arguments[0])), arguments[1])
        self._is_own = recording.was_run = True
        if operation.by_pillow and not operation.has_kernel(parent.mode, shape, arguments):
            if self._fetch is not None:
                self._fetch.counters.leave(f"Pillow's {operation.name}", _NO_KERNEL)
            return operation.by_pillow(unpacked(pixels, parent.mode, parent.size), *arguments)
        assert operation.kernel is not None
        pixels, self._used_kernel = packed(pixels), True
        if operation.in_place and (pixels.readonly or not is_own):
            pixels = self._copy(pixels)
        return operation.kernel(pixels, shape, *arguments) or pixels

    def _copy(self, pixels: Pixels) -> memoryview:
        return memoryview(bytearray(packed(pixels)))

    def _read_source(self, recording: Recording, box: Box | None) -> Pixels:
        if recording.operation is FILL:
            return memoryview(recording.arguments[0] * (recording.size[0] * recording.size[1]))
        assert recording.source is not None
        assert recording.origin is not None
        started = self._fetch.profiler.start() if self._fetch and recording.origin.is_timed else None
        pixels = recording.source.read(box, self._for_step)
        if self._fetch and started:
            self._fetch.profiler.stop(started)  # So that no step is charged for it.
        return pixels

    def _find(self, recording: Recording, rest: list[Recording]) -> Pixels | None:
        """Return the recording's pixels if they exist or are needed for their own sake, and else None."""
        if recording.pixels is not None or recording.parent is None:
            return recording.pixels
        if recording.node is not None and (pixels := self._from_pool(recording)) is not None:
            return pixels
        if recording.timed_as is not None or _is_needed_again(recording, rest):
            return self._compute(recording)
        return None

    def _compute(self, recording: Recording) -> Pixels:
        """Compute a recording whole, and keep its pixels."""
        assert recording.parent is not None
        fetch, place = self._fetch, recording.timed_as
        started = fetch.profiler.start() if fetch and place else None
        recording.keep(pixels := packed(self._fuse(*self._up_to_last_fusion(recording.parent, [recording]))))
        if fetch and place and started:
            place.deferred.add(fetch.profiler.stop(started))
        return pixels

    def _from_pool(self, recording: Recording) -> Pixels | None:
        fetch, origin = self._fetch, recording.origin
        if fetch is None or fetch.store is None or origin is None or (key := recording.key()) is None:
            return None
        room = recording.nbytes + NOTE_ROOM
        lookup = Lookup(fetch.store, fetch.counters, key, recording.node, room, _WAIT_S, is_step=True)

        def use(held: Held) -> memoryview:
            self._held += (held,)
            origin.note_pooled_step(was_found=True)
            return held.data

        def compute() -> Pixels | None:
            self._for_step = True  # Even without room: the decode, which is larger, shouldn't take its place.
            if not lookup.has_room():
                return None
            lookup.publish(pixels := packed(self._compute(recording)))
            origin.note_pooled_step(was_found=False)
            return pixels

        if recording.is_published:
            return front.get_or_compute(lookup, use, compute, keep_pin=True)
        return front.get(lookup, use, keep_pin=True)


def _is_needed_again(recording: Recording, rest: list[Recording]) -> bool:
    """Whether it has several uses, or else an image still has it and keeping its pixels costs nothing."""
    if recording.was_run or recording.children > 1:
        return True
    is_fused_on = recording.operation in FUSED and (not rest or rest[-1].operation in FUSED)
    return not is_fused_on and recording.holder() is not None
