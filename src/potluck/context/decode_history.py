"""What earlier fetches found out about which work on decodes is wasted."""

import time
from dataclasses import dataclass

FIRST_SPARE_S = 0.03  # Of an epoch's spare time, what a worker has at its start.
_SPARE_SHARE, _REINVESTED = 0.02, 0.5  # Of the time that passes, and of the time that the pool saves.


@dataclass(slots=True)
class Backoff:
    """A decoder's consecutive calls that were left to its library. The longer, the fewer are inspected."""

    outlasts_epoch: bool  # True if none of the decoder's calls has been shared in this epoch.
    label: str = ""  # The last call's key in `Counters.left_alone`.
    length: int = 0
    to_skip: int = 0  # How many more calls go to the library without being inspected.


class SpareTime:
    """The time that may go to pooling video and audio, which is so little that no epoch is slower for it."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._since = seconds, time.monotonic()

    def add(self, saved_s: float) -> None:
        """Record how much sooner a call ended than the library's would have. It is negative for a loss."""
        self._seconds += min(saved_s, _REINVESTED * saved_s)

    def left_s(self) -> float:
        return self._seconds + _SPARE_SHARE * (time.monotonic() - self._since)


class DecodeHistory:
    """The back-off of each decoder, the switch for partial decoding, and the time for pooling streams."""

    def __init__(self) -> None:
        self.backoffs: dict[str, Backoff] = {}  # By the decoder's name.
        self.decodes_partly = True  # Until an image is needed again after a part of it has been decoded.
        self.spare_time = SpareTime(FIRST_SPARE_S)

    def start_epoch(self) -> None:
        self.backoffs = {name: backoff for name, backoff in self.backoffs.items() if backoff.outlasts_epoch}
        self.decodes_partly = True
        self.spare_time = SpareTime(min(self.spare_time.left_s(), FIRST_SPARE_S))
