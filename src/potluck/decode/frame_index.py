"""Which frames a call of TorchCodec asks for, and how its decoder gets to them, as in the library's C++."""

import math
import platform
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from potluck.decode.streams import NUMBERS

_INTEGERS = {int, np.int32, np.int64}
_MOST_RESAMPLED = 1 << 20
_CONVERSION = 0.25  # Of a frame to RGB, in decodes of a frame.


class FrameIndex:
    """A stream's frames in the order in which they are played: when each starts and ends, and the keyframes.

    A method that is named after an operator takes its arguments, and returns the indices of its frames. It
    returns None wherever the library would raise, or its choice of a frame is in doubt.
    """

    def __init__(self, table: bytes, numerator: int, denominator: int) -> None:
        """`table` has three rows of int64: each frame's timestamp, its duration, and 1 for a keyframe."""
        self._ticks, durations, is_key = np.frombuffer(table, np.int64).reshape(3, -1)
        self._time_base = numerator, denominator
        self.starts, self._durations, self._ends = (
            ticks.astype(float) * numerator / denominator
            for ticks in (self._ticks, durations, np.maximum.accumulate(self._ticks + durations))
        )  # `_ends` has the time by which a frame and all before it have ended.
        self._keyframes: list[int] = np.flatnonzero(is_key).tolist()

    def get_frame_at_index(self, frame_index: Any) -> list[int] | None:
        return self._checked([int(frame_index)]) if type(frame_index) in _INTEGERS else None

    def get_frames_at_indices(self, frame_indices: Any) -> list[int] | None:
        return self._checked(frame_indices.tolist()) if _is_vector(frame_indices, torch.int64) else None

    def get_frames_in_range(self, start: Any, stop: Any, step: Any = 1) -> list[int] | None:
        plain = {type(start), type(stop), type(step)} <= _INTEGERS
        return (
            list(range(start, stop, step)) if plain and step > 0 <= start < stop <= len(self.starts) else None
        )

    def get_frame_at_pts(self, seconds: Any) -> list[int] | None:
        """The library seeks to the nearest tick, and takes the first frame that ends after `seconds`."""
        if type(seconds) not in NUMBERS or not (found := self._played_at([seconds := float(seconds)])):
            return None
        index, (numerator, denominator) = found[0], self._time_base
        is_played = (self._ends[index - 1] if index else -math.inf) <= seconds < self._ends[index]
        following = self._ticks[index + 1] if index + 1 < len(self._ticks) else math.inf
        return found if is_played and seconds * denominator / numerator < following - 0.5 else None

    def get_frames_by_pts(self, timestamps: Any) -> list[int] | None:
        return self._played_at(timestamps.tolist()) if _is_vector(timestamps, torch.float64) else None

    def get_frames_by_pts_in_range(
        self, start_seconds: Any, stop_seconds: Any, fps: Any = None
    ) -> list[int] | None:
        if not {type(start_seconds), type(stop_seconds), float if fps is None else type(fps)} <= NUMBERS:
            return None
        start, stop = float(start_seconds), float(stop_seconds)
        if not (start < stop <= self._ends[-1] and (first := self._played_at([start]))):
            return None
        if fps is None:
            return list(range(first[0], np.searchsorted(self.starts, stop, "left")))
        # Other processors' builds may fuse the multiplication and the addition, which rounds differently.
        if platform.machine() != "x86_64" or not 0 < (stop - start) * float(fps) < _MOST_RESAMPLED:
            return None
        return self._played_at(resampled_times(start, stop, fps)[0])

    def times_of(self, indices: list[int]) -> list[list[float]]:
        """Return these frames' starts and their durations."""
        return [self.starts[indices].tolist(), self._durations[indices].tolist()]

    def seeks(self) -> dict[float, int]:
        """Return the seconds and ticks of each keyframe, and of both ends of what precedes the first.

        An edit list may hide the keyframe of those frames, and the library then seeks to the frame itself.
        """
        first = self._keyframes[0] if self._keyframes else len(self.starts)
        indices = [0, max(first - 1, 0), *self._keyframes]
        return dict(zip(self.starts[indices].tolist(), self._ticks[indices].tolist(), strict=True))

    def keyframe_of(self, index: int) -> int:
        return self._keyframes[place - 1] if (place := bisect_right(self._keyframes, index)) else 0

    def passed(self, last: int | None, indices: Sequence[int]) -> Iterator[range]:
        """Yield the frames that are decoded for each of these, by a decoder that has just given `last`."""
        for index in indices:
            keyframe = self.keyframe_of(index)
            yield range(last + 1 if last is not None and keyframe <= last < index else keyframe, index + 1)
            last = index

    def work(self, last: int | None, indices: Sequence[int]) -> float:
        """Return what these frames cost such a decoder, in decodes of a frame."""
        return sum(map(len, self.passed(last, indices))) + _CONVERSION * len(indices)

    def _checked(self, indices: list[int]) -> list[int] | None:
        """Negative indices stay so, since the library decodes them first."""
        return (
            indices
            if indices and -len(self.starts) <= min(indices) <= max(indices) < len(self.starts)
            else None
        )

    def _played_at(self, times: list[float]) -> list[int] | None:
        begin, end = float(self.starts[0]), float(self._ends[-1])
        if not (times and all(begin <= time < end for time in times)):
            return None
        return list((np.searchsorted(self.starts, times, "right") - 1).tolist())


def resampled_times(start_seconds: Any, stop_seconds: Any, fps: Any) -> tuple[list[float], list[float]]:
    """Return the start and the duration of each frame of a range that is played at another rate."""
    start, duration = float(start_seconds), 1 / float(fps)
    whole, fraction = divmod((float(stop_seconds) - start) * float(fps), 1)
    count = int(whole) + (fraction >= 0.5)
    return [start + number * duration for number in range(count)], [duration] * count


def _is_vector(tensor: Any, dtype: torch.dtype) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_cpu and tensor.dtype is dtype and tensor.ndim == 1
