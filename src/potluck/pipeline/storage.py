"""Lazy storage: what a Pillow image holds in place of its pixels during a fetch.

Pillow's methods check their arguments, warn, and see to `info` and the palette in Python, and then call one
method of the image's storage. Lazy storage records that call and returns more lazy storage, so all the rest
is still Pillow's own code. `patches/pillow.py` shows it only to the methods that are known to work with it.
"""

import functools
from collections.abc import Callable
from typing import Any

from potluck.context.torch_internals import untraced
from potluck.pipeline import tracking
from potluck.pipeline.lifetime import MOST_BYTES, Recordings
from potluck.transforms import kernels
from potluck.transforms.operations import calls
from potluck.transforms.operations.packing import (
    CHANNELS,
    PLAIN_MODES,
    STORAGE,
    Storage,
    pillow_blend,
    pillow_new,
)
from potluck.transforms.operations.recording import Recording
from potluck.transforms.operations.table import FILL, RESIZE, WARP

SMALL_PIXELS = 64 * 64  # Up to this size, Pillow makes a call in less time than it takes to record it.
_LONGEST_RECORDING = 48  # Operations. An image that has had more gets its pixels.
_MOST_CHILDREN = 32  # An image that is cut into more is left to Pillow, whose small calls are quicker.
_READERS = frozenset({"getband", "getbbox", "getextrema", "histogram", "split"})
_PALETTE_READERS = frozenset({"getpalette", "getpalettemode"})
_PALETTE_WRITERS = frozenset({"putpalette", "putpalettealpha", "putpalettealphas"})


class LazyStorage:
    """An image's storage as a recording, until it is handed out. It may also just wrap Pillow's own."""

    __slots__ = ("__weakref__", "_palette", "_real", "owner", "readonly", "recording")

    def __init__(
        self,
        owner: Recordings,
        recording: Recording | None,
        palette: Storage | None = None,
        real: Storage | None = None,
    ) -> None:
        """In mode P, `palette` is storage of one pixel that carries the palette."""
        self.owner, self.recording, self._palette, self._real = owner, recording, palette, real
        self.readonly = 0 if real is None else getattr(real, "readonly", 0)
        if recording is not None:
            owner.note_holder(self)

    @property
    def mode(self) -> str:
        return (self.recording or self._real).mode  # type: ignore[union-attr]

    @property
    def size(self) -> tuple[int, int]:
        return (self.recording or self._real).size  # type: ignore[union-attr]

    @property
    def bands(self) -> int:
        return CHANNELS.get(self.mode) or int(self.read().bands)

    def read(self) -> Storage:
        """Return Pillow's storage for reading only. The recording, and so its key, stays."""
        return self._make_real(keeps=True)

    @untraced
    def hand_out(self) -> Storage:
        """Return Pillow's storage, which anyone may change from now on. That ends the recording."""
        real, self.recording = self._make_real(keeps=False), None
        return real

    def _make_real(self, keeps: bool) -> Storage:
        with self.owner.pins.lock:
            if self._real is None:
                assert self.recording is not None
                self._real = self.owner.to_storage(self.recording, self._palette, keeps)
            return self._real

    def pixel_access(self, readonly: int) -> Any:
        return Unopened(self, readonly) if self.recording else self.read().pixel_access(readonly)

    def copy(self) -> Any:
        return self._derived(recording) if (recording := self.recording) else self.read().copy()

    def histogram(self, *arguments: Any) -> Any:
        recording = self.recording
        if recording and not arguments and recording.mode in PLAIN_MODES and not kernels.unavailable():
            return self.owner.histogram(recording)
        return self._call_pillow("histogram", *arguments)

    def paste(self, *arguments: Any) -> None:
        if not (len(arguments) == 2 and self._draw(calls.paste, *arguments)):
            self._call_pillow("paste", *arguments)

    def transform(self, box: Any, image: Any, *how: Any) -> None:
        if not self._draw(calls.transform, image, box, *how):
            self._call_pillow("transform", box, image, *how)
        elif image._palette is not None:
            self._palette = image._palette.copy()

    def __getattr__(self, name: str) -> Any:
        if name in _PALETTE_READERS or name in _PALETTE_WRITERS:
            return self._palette_method(name)
        if callable(getattr(STORAGE, name)):
            return functools.partial(self._call_pillow, name)
        return getattr(self.hand_out(), name)

    def _palette_method(self, name: str) -> Any:
        if self.recording is None or (self._palette is None and name in _PALETTE_WRITERS):
            return getattr(self.hand_out(), name)
        if name in _PALETTE_WRITERS:
            self._real = None
        return getattr(pillow_new(self.mode, (1, 1)) if self._palette is None else self._palette, name)

    def _call_pillow(self, name: str, *arguments: Any) -> Any:
        real = self.read() if name in _READERS or name in calls.METHODS else self.hand_out()
        return getattr(real, name)(*[a.read() if type(a) is LazyStorage else a for a in arguments])

    def _derived(self, recording: Recording) -> "LazyStorage":
        return LazyStorage(self.owner, recording, None if self._palette is None else self._palette.copy())

    def _record(self, call: Callable[..., Recording], *arguments: Any) -> Recording | None:
        """Return the recording of a call's result, or None if Pillow is to make the call now."""
        try:
            if (recording := self.recording) is not None:
                if recording.children >= _MOST_CHILDREN:
                    self.hand_out()
                    return None
                recordable = recording.length < _LONGEST_RECORDING and recording.mode in CHANNELS
                return call(recording, *arguments) if recordable else None
            if not _can_copy(real := self.read()):
                return None
            worth = _repays_a_copy(call(Recording(real.mode, real.size), *arguments))
            return call(self.owner.snapshot(real), *arguments) if worth else None
        except calls.REFUSALS:
            return None

    def _draw(self, call: Callable[..., Recording], image: Any, *arguments: Any) -> bool:
        """Record a call that draws another image on this one, if this one is still blank."""
        canvas = self.recording
        if canvas is None or canvas.operation is not FILL or type(image) is not LazyStorage:
            return False
        if (drawn := image._record(functools.partial(call, canvas), *arguments)) is not None:
            self.recording, self._real = drawn, None
            self.owner.note_holder(self)
        return drawn is not None


def _recording_method(name: str, call: Callable[..., Recording]) -> Callable[..., Any]:
    leads_to_place = name in ("crop", "resize")

    def method(self: LazyStorage, *arguments: Any) -> Any:
        before = self.recording
        if (recording := self._record(call, *arguments)) is None:
            return self._call_pillow(name, *arguments)
        if leads_to_place and before and before.place and self.owner.fetch:
            tracking.note_call(self.owner.fetch, before, recording, name)
        return self._derived(recording)

    return method


for _name, _call in calls.METHODS.items():
    setattr(LazyStorage, _name, _recording_method(_name, _call))


def blend(other: Any, image: Any, factor: Any) -> Any:
    """Record Pillow's `blend` of two images' storage, or else call it."""
    if type(other) is type(image) is LazyStorage and (dull := other.recording):
        recording = image._record(functools.partial(calls.blend, dull), factor)
        if recording is not None and dull.length < _LONGEST_RECORDING:
            return LazyStorage(image.owner, recording)
    return pillow_blend(*[s.read() if type(s) is LazyStorage else s for s in (other, image)], factor)


def _can_copy(real: Storage) -> bool:
    """Whether a recording may start from a copy of Pillow's storage."""
    width, height = real.size
    if not SMALL_PIXELS < width * height <= MOST_BYTES // 3 or max(width, height) > calls.LONGEST:
        return False
    try:
        return not real.getpalettemode()  # `point` can leave a palette on a grey image.
    except ValueError:
        return real.mode in PLAIN_MODES


def _repays_a_copy(recording: Recording) -> bool:
    """Whether an operation's kernel saves more than it costs to copy the whole input out of Pillow."""
    operation, arguments, parent = recording.operation, recording.arguments, recording.parent
    if operation is None or parent is None:
        return False
    if operation is RESIZE:
        left, top, right, bottom = arguments[2] or (0, 0, *parent.size)
        reads_most = 2 * (right - left) * (bottom - top) > parent.size[0] * parent.size[1]
        return reads_most and arguments[1] != kernels.NEAREST and not kernels.unavailable()
    is_costly = operation.in_place or (operation is WARP and 2 * recording.nbytes > parent.nbytes)
    return is_costly and operation.has_kernel(parent.mode, parent.shape, arguments)


class PixelAccess:
    """What `load` returns for lazy storage. Its items are Pillow's own methods, so that loops stay quick."""

    __slots__ = ("__getitem__", "__setitem__", "_readonly", "_storage")


class Unopened(PixelAccess):
    """A `PixelAccess` that has not been used. Most never are."""

    __slots__ = ()

    def __init__(self, storage: LazyStorage, readonly: int) -> None:
        self._storage, self._readonly = storage, readonly

    def __getitem__(self, xy: Any) -> Any:
        return self._open()[xy]

    def __setitem__(self, xy: Any, colour: Any) -> None:
        self._open()[xy] = colour

    def _open(self) -> Any:
        """Become a plain `PixelAccess`. Python looks for `[]` on the class, where it finds the slots."""
        real = self._storage.hand_out().pixel_access(self._readonly)
        for name in ("__getitem__", "__setitem__"):
            vars(PixelAccess)[name].__set__(self, getattr(real, name))
        self.__class__ = PixelAccess  # type: ignore[assignment]
        return real
