"""Sharing a video frame by frame.

A video is shared only if its frames don't depend on how they are reached: `keyframes.py` vouches for it, and
FFmpeg doesn't complain of damage. So the library's decoder may skip whatever the pool has served.
"""

import struct
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from potluck.cache import front
from potluck.cache.arrays import bytes_of
from potluck.cache.front import Lookup
from potluck.context.fetch import Fetch
from potluck.context.interruptions import raise_if_users
from potluck.context.store import Held
from potluck.decode import ffmpeg_log, keyframes
from potluck.decode.arrays import UNUSUAL
from potluck.decode.frame_index import FrameIndex, resampled_times
from potluck.decode.streams import MOST_OWED_S, NOT_NOW, OPERATORS, UNSOUND, Stream

_SINGLE = ("get_frame_at_index", "get_frame_at_pts")
_BATCHES = ("get_frames_at_indices", "get_frames_in_range", "get_frames_by_pts", "get_frames_by_pts_in_range")
_HEAD = struct.Struct("d")  # The seconds that the codec took for a frame. The pixels follow.
_CHUNK = 8 << 20  # Bytes of frames that are decoded at once.
_SECONDS_PER_BYTE = 2e-9  # Roughly, to decode a frame, and again to convert and publish it.
_SKIPPED = 16  # The single frames that aren't looked for after a miss. A look costs a tenth of a decode.
_REPLAYED = 256  # The caller's latest frames, which the library decodes before it takes over.
_ELSEWHERE = -1  # Where the library's decoder is after a failure.


class _Unsound(Exception):
    """The library failed, or gave a frame that it might not give again."""


def complaint_counter() -> Callable[[], int] | None:
    """Return a function that tells how often TorchCodec's FFmpeg has complained, if there is one."""
    return ffmpeg_log.counter(sys.modules["torchcodec"].core_library_path)


def _attempt(decode: Callable[[], Any]) -> Any:
    try:
        return decode()
    except (IndexError, RuntimeError) as error:
        raise_if_users(error)
        return None


class _Clip:
    """The frames of one call, as they arrive from the pool and from the library."""

    def __init__(self, indices: list[int], shape: list[int]) -> None:
        self.data = torch.empty((len(indices), *shape), dtype=torch.uint8, device="cpu")
        self._memory, self._size = bytes_of(self.data), self.data.stride(0)
        self.frame_s = 0.0  # What decoding one takes.
        self.missing: dict[int, list[int]] = {}  # The rows that wait for each frame.
        for row, index in enumerate(indices):
            self.missing.setdefault(index, []).append(row)

    def put(self, index: int, pixels: memoryview) -> None:
        for row in self.missing.pop(index, ()):
            self._memory[row * self._size : (row + 1) * self._size] = pixels

    def take(self, index: int, held: Held) -> bool:
        (self.frame_s,) = _HEAD.unpack_from(held.data)
        self.put(index, held.data[_HEAD.size :])
        return True


class VideoStream(Stream):
    """Serves each call from the pool's frames, and has the library decode the rest."""

    CREATE, METADATA = "create_video_decoder", "VideoStreamMetadata"

    _last: int | None = None  # The last frame that the caller got.
    _reached: int | None = None  # The last that the library's decoder gave, which may be another.
    _complaints: int | None = None  # FFmpeg's count, before the library began on this stream's latest frames.
    _to_skip = 0

    def _describe(self) -> object:
        """Return the index and a frame's layout. The library doesn't show its index, so this scans again."""
        decoder, number, metadata = self.open()
        try:
            demuxer = self._library.create_demuxer(source=self._source.given)
            OPERATORS._blocks_demuxer_add_stream(demuxer, number, None)
            starts, durations, is_key, *time_base = OPERATORS._blocks_demuxer_scan(demuxer, number)
            if not 0 < len(starts) == metadata.num_frames or (starts[1:] <= starts[:-1]).any():
                return None
            table = np.array([starts.numpy(), durations.numpy(), is_key.numpy()], np.int64).tobytes()
            index = FrameIndex(table, *time_base)
            if not keyframes.are_independent(demuxer, number, metadata, index.seeks()):
                return None
            frame, start, _ = self._watched(partial(OPERATORS.get_frame_at_index, decoder, frame_index=0), 0)
        except (RuntimeError, _Unsound) as error:
            raise_if_users(error)
            return None
        frame = self._interleaved(frame)  # At some widths, FFmpeg leaves gaps between its rows.
        layout = tuple(frame.shape), frame.stride(), frame.untyped_storage().resizable()
        return (table, time_base, layout) if start.item() == index.starts[0] else None

    def _prepare(self, description: Any) -> None:
        table, time_base, (self._shape, self._strides, self._is_resizable) = description
        self._index, self._frame_bytes = FrameIndex(table, *time_base), self._shape[0] * self._shape[1] * 3
        self._given: deque[int] = deque(maxlen=_REPLAYED)

    def _call(self, fetch: Fetch | None, name: str, options: dict[str, Any], own: Callable[[], Any]) -> Any:
        asked = getattr(self._index, name)(**options) if name in _SINGLE or name in _BATCHES else None
        if asked is None:
            if type(options.get("frame_index")) is int:  # It only raises, as at the end of a `for` loop.
                return own()
            return self._leave_for_good(fetch, UNUSUAL, own)
        count = len(self._index.starts)
        indices, order = [index % count for index in asked], [index % count for index in sorted(set(asked))]
        self._to_skip = self._to_skip - 1 if name in _SINGLE else -1
        try:
            clip = self._gather(fetch, indices, order) if fetch and self._to_skip < 0 else None
            result = self._result(clip, name, indices, options) if clip else self._watched(own, order[-1])
        except _Unsound:
            self._mark_unsound(fetch)
        else:
            self._last = order[-1]
            self._given.extend(order)
            return result
        return self._leave_for_good(fetch, UNSOUND, own)

    def _gather(self, fetch: Fetch, indices: list[int], order: list[int]) -> _Clip | None:
        """Return the call's frames, or None if the pool neither has nor is to get any of them."""
        began, clip = time.thread_time(), _Clip(indices, self._shape)
        work = self._index.work(self._last, order)
        self._take(fetch, clip)
        if not clip.missing:
            self._sharing.note_shared(fetch, self._key, None, self._frame_bytes)
        elif self._may_publish(fetch, self._frame(fetch, first := min(clip.missing))):
            # The claim is on the keyframe, since workers that start from one would decode the same frames.
            cost_s = work * self._frame_bytes * _SECONDS_PER_BYTE
            claim = self._lookup(fetch, ("from", self._index.keyframe_of(first)), self._frame_bytes, cost_s)
            began += front.get_or_compute(claim, lambda _: None, partial(self._fill, fetch, clip))
        elif len(clip.missing) < len(order):
            began += self._decode(fetch, clip, sorted(clip.missing), publishes=False)
        else:
            self._sharing.leave(fetch, NOT_NOW)
            self._to_skip = _SKIPPED + 1
            return None
        fetch.history.spare_time.add(work * clip.frame_s - (time.thread_time() - began))
        return clip

    def _take(self, fetch: Fetch, clip: _Clip) -> None:
        for index in list(clip.missing):
            front.get(self._frame(fetch, index), partial(clip.take, index))

    def _fill(self, fetch: Fetch, clip: _Clip) -> float:
        """Decode and publish what is missing. One frame costs the whole way from its keyframe.

        A video that is known and yet misses is read at random, so the frames on that way are published too,
        as far as there is time.
        """
        self._take(fetch, clip)  # Another worker may have decoded them meanwhile.
        wanted = sorted(clip.missing)
        if not self._is_new_in(fetch):
            way = (index for run in self._index.passed(self._reached, wanted) for index in run)
            lacking = [index for index in way if not (index in clip.missing or self._is_pooled(fetch, index))]
            spare_s = max(fetch.history.spare_time.left_s() + MOST_OWED_S, 0)
            wanted = sorted(wanted + lacking[::-1][: int(spare_s / _SECONDS_PER_BYTE / self._frame_bytes)])
        return self._decode(fetch, clip, wanted, publishes=True) if wanted else 0.0

    def _decode(self, fetch: Fetch, clip: _Clip, wanted: list[int], publishes: bool) -> float:
        """Have the library decode these frames. Return the seconds that opening the container took."""
        began, _ = time.thread_time(), self.open()
        opening_s, decoding_s, work, size = time.thread_time() - began, 0.0, 0.0, self._frame_bytes
        for start in range(0, len(wanted), most := max(_CHUNK // size, 1)):
            run = [index for index in wanted[start : start + most] if publishes or index in clip.missing]
            if not run:
                continue
            work, began = work + self._index.work(self._reached, run), time.thread_time()
            memory = self._frames(run)
            decoding_s += time.thread_time() - began
            clip.frame_s = decoding_s / work
            publishes = publishes and self._frame(fetch, run[0]).has_room() and self._source.is_unchanged()
            for row, index in enumerate(run):
                clip.put(index, pixels := memory[row * size : (row + 1) * size])
                if publishes:
                    self._frame(fetch, index).publish(_HEAD.pack(clip.frame_s), pixels)
            fetch.counters.decoded += len(run)
        self._sharing.note_shared(fetch, self._key, clip.frame_s, size)
        return opening_s

    def _frames(self, indices: list[int]) -> memoryview:
        """Return the pixels of these frames, once they have proved to be what the index says."""
        asked = torch.tensor(indices, device="cpu")
        decode = partial(OPERATORS.get_frames_at_indices, self.open()[0], frame_indices=asked)
        data, *times = self._watched(decode, indices[-1])
        data = self._interleaved(data)
        as_indexed = [one.tolist() for one in times] == self._index.times_of(indices)
        if not (as_indexed and data.is_contiguous() and data.shape[1:] == tuple(self._shape)):
            self._reached = _ELSEWHERE
            raise _Unsound
        return bytes_of(data)

    def _watched(self, decode: Callable[[], Any], last: int) -> Any:
        """Return the result of a call that ends at the frame `last`, unless it fails or FFmpeg complains."""
        count = complaint_counter()
        assert count is not None
        self.open()
        # More threads would also have worked between the calls, and an interrupted call was never checked.
        is_checked = self._options["num_ffmpeg_threads"] == 1 and self._reached != _ELSEWHERE
        if self._complaints is None or is_checked:
            self._complaints = count()
        self._reached = _ELSEWHERE
        if (result := _attempt(decode)) is None or count() != self._complaints:
            raise _Unsound
        self._reached = last
        return result

    def _result(self, clip: _Clip, name: str, indices: list[int], options: dict[str, Any]) -> Any:
        """Return the frames, their starts and their durations, laid out as the library's operator would."""
        data = clip.data
        times: Any = (
            self._index.times_of(indices) if options.get("fps") is None else resampled_times(**options)
        )
        if name in _SINGLE:
            data = torch.empty_strided(self._shape, self._strides, dtype=data.dtype, device="cpu")
            data.copy_(clip.data[0])
            times = [one[0] for one in times]
            if not self._is_resizable:
                data.numpy()
        data = data if self._options["dimension_order"] == "NHWC" else data.movedim(-1, -3)
        return data, *(torch.tensor(one, dtype=torch.float64, device="cpu") for one in times)

    def _interleaved(self, frames: torch.Tensor) -> torch.Tensor:
        return frames if self._options["dimension_order"] == "NHWC" else frames.movedim(-3, -1)

    def _catch_up(self) -> None:
        if self._reached != self._last:
            if self._reached is not None and self._source.is_unchanged():
                self._opened = None  # A seek would leave old pictures, which show through damage.
            for index in self._given:
                _attempt(partial(OPERATORS.get_frame_at_index, self.open()[0], frame_index=index))

    def _frame(self, fetch: Fetch, index: int) -> Lookup:
        return self._lookup(fetch, index, self._frame_bytes)

    def _is_pooled(self, fetch: Fetch, index: int) -> bool:
        (lookup := self._frame(fetch, index)).node = None
        return bool(front.get(lookup, lambda _: True))
