"""The free ranges of the pool. Pure."""

from operator import itemgetter


class FreeRanges:
    """A set of free ranges, or holes, in which neighbours are joined."""

    def __init__(self, start: int, end: int) -> None:
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._largest: tuple[int, int] | None = None
        self.total = 0
        self.add(start, end)

    def add(self, start: int, end: int) -> None:
        if start == end:
            return
        if start in self._start_of:
            start, _ = self.remove(self._start_of[start])
        if end in self._end_of:
            _, end = self.remove(end)
        self._end_of[start], self._start_of[end] = end, start
        self.total += end - start
        self._largest = None

    def remove(self, start: int) -> tuple[int, int]:
        end = self._end_of.pop(start)
        del self._start_of[end]
        self.total -= end - start
        self._largest = None
        return start, end

    def largest(self) -> tuple[int, int]:
        """Return the start and the size of the largest hole."""
        if self._largest is None:
            holes = [(start, end - start) for start, end in self._end_of.items()]
            self._largest = max(holes, key=itemgetter(1), default=(0, 0))
        return self._largest

    def ranges(self) -> list[tuple[int, int]]:
        return sorted(self._end_of.items())
