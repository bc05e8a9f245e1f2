"""The profiles that `potluck top` and `potluck report` ask for. Pure."""

from collections import deque

from potluck.protocol import messages as m
from potluck.protocol.profile import Profile

_MOST_ENDED = 32


class Profiles:
    """The latest profile of each job, and of the last few that have ended."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[Profile, float]] = {}  # By the job's number, with when it came.
        self._ended: deque[int] = deque()

    def record(self, number: int, profile: Profile, now: float) -> None:
        self._latest[number] = profile, now

    def end(self, number: int) -> None:
        if number in self._latest:
            self._ended.append(number)
        if len(self._ended) > _MOST_ENDED:
            del self._latest[self._ended.popleft()]

    def after(self, number: int, now: float) -> m.Profiled | m.Ack:
        """Return the profile of the next job after this number. All at once need not fit in a frame."""
        if (following := min((other for other in self._latest if other > number), default=None)) is None:
            return m.Ack()
        profile, at = self._latest[following]
        return m.Profiled(following, profile, now - at, following in self._ended)
