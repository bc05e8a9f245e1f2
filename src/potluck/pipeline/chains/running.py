"""Running the steps of a `Compose` on one value."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from PIL import Image, JpegImagePlugin, PngImagePlugin

from potluck.context.fetch import Fetch
from potluck.decode.formats import FORMATS
from potluck.pipeline.chains.pending import ON_A_TENSOR, Pending
from potluck.pipeline.chains.reading import NO_KERNEL, Reading, name_of
from potluck.pipeline.chains.readings import Readings
from potluck.pipeline.images import LazyImages
from potluck.pipeline.tracking import MIXED, StepTracker, size_of
from potluck.transforms.kernels import MAX_SIDE, Box
from potluck.transforms.lookup_table import BatchSlot
from potluck.transforms.operations.packing import PLAIN_MODES, STORAGE, packed
from potluck.transforms.operations.recording import Recording
from potluck.transforms.shortcuts import tensor_ops
from potluck.transforms.shortcuts.view import View

_IMAGE_TYPES = (Image.Image, JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile)
_MOST_COPIED = 256 * 256  # Pixels. Of a larger image in Pillow's storage, a view copies only the crop.
_OTHER_CLASS = "its input is an open file that is neither JPEG nor PNG, or of a subclass"
_SEVERAL_IMAGES = "its input has an axis of time or of several images"
_OTHER_TENSOR = "on a tensor, only bytes with three channels last in memory have a kernel"


def run_chain(
    steps: Sequence[Any], value: Any, fetch: Fetch, readings: Readings, slot: BatchSlot | None
) -> Any:
    """Return what calling each step in turn gives. A tensor that a kernel writes last may lie in `slot`."""
    readings.begin_run()
    images, is_nested = fetch.layers[LazyImages], fetch.in_step
    is_real = type(value) is Image.Image and type(value._im) is STORAGE
    recording = None if is_real else images.recorded(value)
    tracker = None if is_nested else _new_tracker(fetch, value, recording)
    if tracker is None and type(value) in _IMAGE_TYPES and (fused := readings.fused(steps)):
        with images.pins.lock:
            read = _reader(value, recording)
            if read and (tensor := fused.run(value._mode, value._size, read, slot)) is not None:
                fetch.counters.fused += 1
                return tensor
    run, fetch.in_step = _ChainRun(value, fetch, readings), True
    try:
        run.advance(steps, tracker)
        run.finish(tracker, slot)
    finally:
        fetch.in_step = is_nested
    if tracker:
        fetch.send_new_places()
    return run.value


def _new_tracker(fetch: Fetch, value: Any, recording: Recording | None) -> StepTracker | None:
    """Return a tracker, unless this run is neither timed nor sampled and the pool holds no nodes."""
    profiler = fetch.profiler
    if recording and (origin := recording.origin):
        place = recording.place
        return StepTracker(fetch, place, recording, origin.is_timed) if place else None
    if type(value) in FORMATS and value._im is None:
        return StepTracker(fetch, profiler.decode, None, profiler.times_next_run())
    return StepTracker(fetch, profiler.keyless, recording, True) if profiler.start_run() else None


def _reader(image: Any, recording: Recording | None) -> Callable[[Box | None], memoryview] | None:
    """Return a function that gives an image's pixels, if that takes no operation and no large copy."""
    if recording is not None:
        if (pixels := recording.pixels) is not None:
            return lambda box: pixels
        return recording.source.read if recording.source else None
    (width, height), storage = image._size, image._im
    if type(storage) is not STORAGE or (storage.mode, storage.size) != (image._mode, image._size):
        return None
    is_loaded = type(image) is Image.Image or not image.tile
    return (lambda box: packed(storage)) if is_loaded and 0 < width * height <= _MOST_COPIED else None


def _why_refused(value: Any, reading: Reading) -> str:
    if not (reading.on_tensors and isinstance(value, torch.Tensor)):
        return _OTHER_CLASS if isinstance(value, Image.Image) else ON_A_TENSOR
    return _SEVERAL_IMAGES if value.ndim > 3 else _OTHER_TENSOR


class _ChainRun:
    """The latest real value of a run, and the shortcuts that are pending on it."""

    _pending: Pending | None = None
    _ran_user_code = False  # Since the readings were last checked.

    def __init__(self, value: Any, fetch: Fetch, readings: Readings) -> None:
        self.value, self._fetch, self._readings = value, fetch, readings
        self._images = fetch.layers[LazyImages]

    def advance(self, steps: Iterable[Any], tracker: StepTracker | None) -> str | None:
        """Run or queue each step. Return a reason if any of them was left to its library."""
        known, left = self._readings.by_step, None
        for step in steps:
            # A refusal is always safe, so only other readings must be checked after user code.
            if (reading := known.get(id(step))) is None or (self._ran_user_code and not reading.refusal):
                reading = self._read(step)
            if reading.is_compose:
                left = self.advance(step.transforms, tracker) or left
                continue
            started = tracker.start() if tracker else None
            if reading.choice:
                if self._pending and not self._pending.allows_later_draws():
                    self.finish(tracker, None)
                refusal = self.advance(reading.choice(), None) and MIXED
            elif refusal := reading.refusal or (
                self._pending.add(reading) if self._pending else self._begin(reading)
            ):
                refusal = self._call(reading, refusal, tracker)
            if tracker and not tracker.has_ended:
                pending = self._pending
                recording = pending.recording if pending else self._images.recorded(self.value)
                size = pending.size if pending else size_of(self.value)
                tracker.stop(started, reading.identity, refusal, recording, size)
            left = refusal or left
        return left

    def finish(self, tracker: StepTracker | None, slot: BatchSlot | None) -> None:
        if (pending := self._pending) is not None:
            started = tracker.start() if tracker else None
            self.value, self._pending = pending.finish(slot), None
            if tracker:
                tracker.stop_writing(started)

    def _read(self, step: Any) -> Reading:
        if self._ran_user_code:
            self._readings.refresh()
            self._ran_user_code = False
        return self._readings.by_step.get(id(step)) or self._readings.read(step)

    def _begin(self, reading: Reading) -> str | None:
        """Queue the first of some shortcuts, or return why the value can't have them."""
        value, counters = self.value, self._fetch.counters
        if type(value) in _IMAGE_TYPES:
            if value._mode not in PLAIN_MODES:
                return "only RGB and greyscale images have kernels"
            if not 0 < min(value._size) <= max(value._size) <= MAX_SIDE:
                return "the image is empty or enormous"
            self._pending = Pending(View(value, self._images), counters)
        elif reading.on_tensors and tensor_ops.is_packed_rgb(value):
            self._pending = Pending.of_tensor(value, self._images, counters)
        else:
            return _why_refused(value, reading)
        return self._pending.add(reading)

    def _call(self, reading: Reading, refusal: str, tracker: StepTracker | None) -> str | None:
        """Call the step itself. Return the refusal, unless its own calls turn out to reach the kernels."""
        self.finish(tracker, None)
        step, before, counters = reading.step, self.value, self._fetch.counters
        fused, recording_steps = counters.fused, self._fetch.profiler.recording_steps
        self.value = step(before)
        self._ran_user_code = True
        if self.value is before:  # It acts only at times.
            is_known = refusal is not NO_KERNEL and self._images.recorded(before) is not None
            is_recorded = is_known or id(step) in recording_steps
        elif is_recorded := self._images.recorded(self.value) is not None:
            recording_steps.add(id(step))
        on_tensor = reading.on_tensors and not isinstance(before, Image.Image)
        has_tensor_kernel = refusal is not NO_KERNEL and (reading.parameters or on_tensor)
        if is_recorded or (has_tensor_kernel and counters.fused > fused):
            return None
        counters.leave(name_of(step), refusal)
        return refusal
