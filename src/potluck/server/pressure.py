"""How much more memory the pool may take, and how much it must give back, under each limit. Pure.

A page of the pool is charged to the cgroups of the worker that first wrote it, its *payers*, and stays so
until it is freed. The machine counts as one more payer.
"""

from collections.abc import Iterable

from potluck.machine.cgroups import Room

Payers = frozenset[str]

# With less than the reserve free, the pool shrinks until twice as much is. It grows only above that.
_RESERVE, _LARGEST_RESERVE = 0.05, 4 << 30
_UNLIMITED = 1 << 60


def _reserve(room: Room) -> int:
    return min(int(room.limit * _RESERVE), _LARGEST_RESERVE)


def shortfall(room: Room) -> int:
    return 2 * _reserve(room) - room.free if room.free < _reserve(room) else 0


class Pressure:
    def __init__(self) -> None:
        self._spare: dict[str, int] = {}

    def note(self, rooms: Iterable[Room]) -> None:
        self._spare = {room.name: max(0, room.free - 2 * _reserve(room)) for room in rooms}

    def spare(self, payers: Payers) -> int:
        return max(0, min((self._spare.get(name, _UNLIMITED) for name in payers), default=_UNLIMITED))

    def short_of(self, size: int, payers: Payers) -> Payers:
        return frozenset(name for name in payers if self._spare.get(name, _UNLIMITED) < size)

    def charge(self, payers: Payers, size: int) -> None:
        """Until the next reading. A negative size is a refund."""
        for name in payers & self._spare.keys():
            self._spare[name] -= size
