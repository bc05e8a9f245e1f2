"""Following an image from place to place, to time its steps and to mark the results that the pool may hold.

In a `Compose`, each step leads to a place. Elsewhere each resize and crop does, and so do all the calls
between the last of those and the reading of the pixels. Places are only hints: keys alone find values.
"""

import numpy as np
import torch
from PIL import Image

from potluck.context.fetch import Fetch
from potluck.context.places import Place
from potluck.context.profiler import Started
from potluck.protocol.chains import Kind
from potluck.transforms.operations.recording import Recording

MIXED = "some of its steps have no kernel"

_MOST_CALLS = 6  # How deep Pillow calls lead to places of their own.
_OTHER_CALLS = "other Pillow calls"
_NO_KEY = "its input is not a file as it was decoded"
_NOT_RECORDED = "its result is not made by recorded Pillow calls"
_AFTER_UNKNOWN = "it follows a step that is not shared"


def note_call(fetch: Fetch, before: Recording, after: Recording, name: str) -> None:
    """Move a tracked image on to the place after a Pillow call, unless a step of a `Compose` made it."""
    if (
        not fetch.in_step
        and before.place is not None
        and before.place.depth < _MOST_CALLS
        and after is not before
    ):
        _reach_by_call(fetch, after, before.place.after(f"{name} {after.mode}", f"Image.{name}"))


def note_exit(fetch: Fetch, recording: Recording) -> None:
    """End a tracked image's chain, because its pixels are about to be read outside a `Compose`."""
    if fetch.in_step or (place := recording.place) is None:
        return
    if not recording.is_at_place and recording.parent is not None:
        _reach_by_call(fetch, recording, place.after(_OTHER_CALLS, _OTHER_CALLS))
    fetch.send_new_places()


def _reach_by_call(fetch: Fetch, recording: Recording, place: Place | None) -> None:
    if place is not None and recording.origin is not None:
        place.note_size(recording.nbytes)
        _reach(fetch, recording, place, "unknown", is_new=True, is_timed=recording.origin.is_timed)


def _reach(
    fetch: Fetch, recording: Recording, place: Place, guess: Kind, is_new: bool, is_timed: bool
) -> None:
    """Note that the recording is the result at this place. `is_new` is whether the step added to it."""
    origin = recording.origin
    if is_new:
        recording.place, recording.is_at_place = place, True
        recording.timed_as = place if is_timed else None
    if is_timed and (not is_new or recording.parent is None):
        place.deferred.add(0.0)
    if origin is None:
        return
    if place.kind in ("private", "cheap"):
        place.kind, place.not_shared = guess if is_new or guess == "random" else "cheap", None
    if origin.key is None or fetch.store is None:
        return
    plan = fetch.store.plan
    if place.node in plan.look_up and (place.node in plan.publish or not recording.is_published):
        recording.node, recording.is_published = place.node, place.node in plan.publish
    if origin.is_sampled or is_timed:
        place.compare(origin.layout, recording.digest())
    if origin.is_sampled and place.kind != "cheap":
        fetch.counters.sightings.setdefault((place.node, origin.key[:8]), recording.digest()[:8])


class StepTracker:
    """Follows one value through the steps of a `Compose`."""

    def __init__(self, fetch: Fetch, place: Place, recording: Recording | None, is_timed: bool) -> None:
        self._fetch, self._place, self._is_timed = fetch, place, is_timed
        self._first = self._recording = recording
        self.has_ended = False  # Whether there were too many places, or the file turned out to be untracked.

    def start(self) -> Started | None:
        return self._fetch.profiler.start() if self._is_timed else None

    def stop(
        self,
        started: Started | None,
        step: tuple[str, str, Kind],
        no_kernel: str | None,
        recording: Recording | None,
        size: int,
    ) -> None:
        """Note the end of a step, which has a label, a name and a guess at its kind."""
        label, name, guess = step
        before, profiler = self._place, self._fetch.profiler
        is_untracked = not self._is_timed and recording is not None and recording.place is None
        if self.has_ended or is_untracked or (place := before.after(label, name)) is None:
            self.has_ended = True
            return
        if started:
            place.own.add(profiler.stop(started))
        place.note_size(size)
        place.no_kernel = MIXED if place.no_kernel is MIXED else no_kernel
        if place.kind == "private":
            after_keys = _NOT_RECORDED if before.kind != "private" else _AFTER_UNKNOWN
            place.not_shared = after_keys if place.tree is profiler.decode.tree else _NO_KEY
        if recording is not None:
            is_new = recording is not self._recording and recording.source is None
            _reach(self._fetch, recording, place, guess, is_new, self._is_timed)
            if recording is not self._first and recording.source is None:
                recording.place = place
        self._place, self._recording = place, recording

    def stop_writing(self, started: Started | None) -> None:
        """Charge the writing of a tensor to the step that came last."""
        if started:
            self._place.own.add(self._fetch.profiler.stop(started), is_new_run=False)


def size_of(value: object) -> int:
    if isinstance(value, Image.Image):
        return value.width * value.height * Image.getmodebands(value.mode)
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if type(value) is list or type(value) is tuple:
        return sum(size_of(item) for item in value[:100] if not isinstance(item, list | tuple))
    return value.nbytes if type(value) is np.ndarray else 0
