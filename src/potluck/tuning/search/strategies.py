"""The searches. Each yields the setting to try next, and expects that trial in the record when it resumes.

The most informative trials come first, so the caller may stop at any point and take `record.best()`.
"""

import math
from collections.abc import Generator, Iterator

from potluck.stored.tunings import Setting
from potluck.tuning.search.history import TIE, Trial, TrialHistory, cost
from potluck.tuning.search.space import SearchSpace

_STRIDE, _SHORT_STRIDE = 1.5, 1.12
_RESOLUTION = 1.04  # Counts closer than this can't be told apart in a short trial.
_FED = 0.02  # Of its time, what a step that is kept fed may spend waiting.
_BUSY = 0.97  # Of the CPUs.
_MOST_RUNS, _MOST_NOISY_RUNS = 3, 5
_MOST_REPEATS = 16
_LEAST_DOUBT = 0.01  # Runs differ by this much even when each is steady in itself.
_CONFIDENCE = 2.0  # In standard errors.

_Verdict = Generator[Setting, None, bool]


def grid(space: SearchSpace, record: TrialHistory) -> Iterator[Setting]:
    """DPT's method: every cell, except those beyond one that ran out of memory."""
    for setting in sorted({*space.grid(), space.baseline}, key=cost):
        yield from _once(setting, record)
    record.explored = True
    yield from _repeat_close_calls(record)


def fast(
    space: SearchSpace, record: TrialHistory, guess: Setting, stored: Setting | None = None
) -> Iterator[Setting]:
    """Climbs from `guess` to where the rate levels off, then comes down to the cheapest setting that ties."""
    search = _Fast(space, record)
    start = space.nearest(stored.workers, stored.prefetch_factor) if stored else guess
    yield from _once(start, record)
    yield from _once(space.baseline, record)
    if stored and (yield from search.confirm(start, guess)):
        record.explored = record.confirmed = True
        return
    yield from search.explore(guess)
    record.explored = True
    yield from _repeat_close_calls(record)
    if record.best() != search.choice:  # A lucky or unlucky run had misled it.
        yield from search.explore(guess)
        yield from _repeat_close_calls(record)


def _once(setting: Setting, record: TrialHistory) -> Iterator[Setting]:
    if not record.runs(setting) and not record.is_too_large(setting):
        yield setting


def _doubt(trial: Trial, record: TrialHistory) -> float:
    return max(trial.spread, _LEAST_DOUBT * trial.rate / math.sqrt(record.runs(trial.setting)))


def _repeat_close_calls(record: TrialHistory) -> Iterator[Setting]:
    for _ in range(_MOST_REPEATS):
        if not (close := _close_calls(record)):
            return
        yield min(close, key=lambda trial: (record.runs(trial.setting), -trial.rate)).setting


def _close_calls(record: TrialHistory) -> list[Trial]:
    """The settings for which another run could change the answer."""
    best, fastest, bar = record.best(), record.fastest(), record.bar()
    if best is None or fastest is None:
        return []

    def is_close(trial: Trial) -> bool:
        margin = _CONFIDENCE * math.hypot(_doubt(trial, record), _doubt(best, record))
        if cost(trial.setting) < cost(best.setting):
            return trial.rate + margin >= bar
        return (trial.rate + margin) * (1 - TIE) > best.rate

    rivals = sorted((t for t in record.usable() if t != best and is_close(t)), key=lambda t: -t.rate)
    cheaper = [trial for trial in rivals if cost(trial.setting) < cost(best.setting)]
    leaders = [best, *rivals[:2], *cheaper[:1]] if rivals else []
    return [
        trial
        for trial in leaders
        if record.runs(trial.setting) < (_MOST_NOISY_RUNS if trial.spread > TIE * trial.rate else _MOST_RUNS)
    ]


class _Fast:
    def __init__(self, space: SearchSpace, record: TrialHistory) -> None:
        self._space, self._record = space, record
        self.choice: Trial | None = None

    def confirm(self, stored: Setting, guess: Setting) -> _Verdict:
        """Whether a larger setting is no faster, and a smaller one is slower."""
        space, record = self._space, self._record
        larger = space.nearest(_more(stored.workers), 2 * (stored.prefetch_factor or 1))
        if record.is_too_large(stored) or stored.workers == 0:
            larger = guess
        for other in (larger, space.nearest(_fewer(stored.workers), stored.prefetch_factor)):
            yield from _once(other, record)
        if (best := record.best()) and best.setting != stored and record.rate(stored):
            yield from (stored, best.setting)
        return (best := record.best()) is not None and best.setting == stored

    def explore(self, guess: Setting) -> Iterator[Setting]:
        yield from _once(guess, self._record)
        yield from self._find_one_that_fits()
        if self._record.fastest() is None:
            return
        if self._stalls(self._leader()):
            yield from self._deepen()  # Samples differ much in cost, or the machine is busy.
        yield from self._add_workers()
        if (yield from self._deepen()):
            yield from self._add_workers()
        yield from self._trim_workers()
        yield from self._try_without_workers()
        yield from self._trim_prefetch()
        self.choice = self._record.best()

    def _leader(self) -> Setting:
        fastest = self._record.fastest()
        return fastest.setting if fastest else self._space.baseline

    def _cheapest(self) -> Setting:
        best = self._record.best()
        return best.setting if best else self._space.baseline

    def _is_fed(self) -> bool:
        fastest = self._record.fastest()
        return fastest is not None and fastest.waited <= _FED

    def _is_steady(self, setting: Setting) -> bool:
        """If not, a cheaper setting could tie with it only by luck."""
        trial = self._record.summary(setting)
        return trial is not None and not trial.is_unsteady

    def _stalls(self, setting: Setting) -> bool:
        """The sign is an unsteady rate with CPUs to spare."""
        trial = self._record.summary(setting)
        return bool(trial and trial.is_unsteady and trial.cpu < _BUSY * self._space.cpus)

    def _find_one_that_fits(self) -> Iterator[Setting]:
        workers = self._space.baseline.workers
        while self._record.fastest() is None:
            yield from _once(self._space.nearest(workers, 1), self._record)
            if not workers:
                return
            workers //= 2

    def _gains(self, setting: Setting, over: Setting) -> _Verdict:
        """A wrong "no" ends the climb. So a near miss gets a second run, and a stalling one the benefit."""
        record = self._record
        yield from _once(setting, record)
        trial, needed = record.summary(setting), record.rate(over) * (1 + TIE)
        if trial and (other := record.summary(over)) and self._stalls(over):
            return (
                trial.rate + _CONFIDENCE * math.hypot(trial.spread, other.spread) > needed
                and not trial.stopped
            )
        if trial and record.runs(setting) == 1 and trial.rate < needed < trial.rate + trial.spread:
            yield setting
        return record.rate(setting) > needed

    def _add_workers(self) -> Iterator[Setting]:
        leader = self._leader()
        if self._stalls(leader) and self._record.rate(
            deep := self._space.nearest(leader.workers, self._space.most_prefetch)
        ):
            leader = deep
        while not self._is_fed() and (larger := self._next_above(leader)):
            if larger.workers < leader.workers * _SHORT_STRIDE:  # Noise could hide what it gains.
                yield from _once(larger, self._record)
            elif not (yield from self._gains(larger, leader)) and not self._record.is_too_large(larger):
                return
            leader = leader if self._record.is_too_large(larger) else larger

    def _next_above(self, leader: Setting) -> Setting | None:
        """A stride further, but at most halfway to where memory ran out. A shallower prefetch may fit."""
        space, workers = self._space, leader.workers
        wall = self._wall(leader)
        if wall is None and self._stalls(leader) and workers < space.most_workers:
            return space.nearest(max(1, 2 * workers), leader.prefetch_factor)
        if wall is None:
            return (
                space.nearest(_more(workers), leader.prefetch_factor)
                if workers < space.most_workers
                else None
            )
        if wall > max(workers + 1, workers * (1 + TIE)):
            further = max(_more(workers), math.isqrt(workers * wall))
            return space.nearest(min(further, (workers + wall) // 2), leader.prefetch_factor)
        shallower = space.nearest(wall, 1)
        return None if self._record.is_too_large(shallower) else shallower

    def _wall(self, leader: Setting) -> int | None:
        """The fewest workers known to be too many at the leader's prefetch."""
        counts = range(leader.workers + 1, self._space.most_workers + 1)
        settings = (self._space.nearest(count, leader.prefetch_factor) for count in counts)
        return next((setting.workers for setting in settings if self._record.is_too_large(setting)), None)

    def _deepen(self) -> _Verdict:
        """Whether the deepest prefetch that fits is faster. It is when samples differ much in cost."""
        leader, prefetch = self._leader(), self._space.most_prefetch
        while leader.workers and prefetch > (leader.prefetch_factor or 0) and not self._is_fed():
            deeper = Setting(leader.workers, prefetch)
            if (yield from self._gains(deeper, leader)):
                return True
            if not self._record.is_too_large(deeper):
                break
            prefetch //= 2
        return False

    def _trim_workers(self) -> Iterator[Setting]:
        """Bisects between the cheapest setting that ties and the nearest below it that doesn't."""
        while (best := self._cheapest()).workers > self._space.fewest_workers and self._is_steady(best):
            slower = self._most_known_slower(best)
            if best.workers <= max(slower + 1, slower * _RESOLUTION):
                break
            workers = max((slower + best.workers) // 2, best.workers // 2)
            fewer = self._space.nearest(workers, best.prefetch_factor)
            if self._record.runs(fewer) or self._record.is_too_large(fewer):
                break
            yield fewer

    def _most_known_slower(self, best: Setting) -> int:
        """A run with a shallower prefetch says nothing: that may have been what it lacked."""
        depth = best.prefetch_factor or 0
        alike = [t.num_workers for t in self._record.usable() if (t.prefetch_factor or depth) >= depth]
        return max((workers for workers in alike if workers < best.workers), default=-1)

    def _try_without_workers(self) -> Iterator[Setting]:
        """Worth a trial where workers add little, as when passing a batch costs more than making it."""
        space, record = self._space, self._record
        best = record.best()
        if best and not space.fewest_workers and (best.num_workers <= 2 or best.cpu <= 2):
            yield from _once(Setting(0, None), record)

    def _trim_prefetch(self) -> Iterator[Setting]:
        while ((best := self._cheapest()).prefetch_factor or 0) > 1 and self._is_steady(best):
            shallower = Setting(best.workers, (best.prefetch_factor or 0) // 2)
            if self._record.runs(shallower):
                return
            yield shallower


def _more(workers: int) -> int:
    return max(workers + 1, round(workers * _STRIDE))


def _fewer(workers: int) -> int:
    return min(workers - 1, round(workers / _STRIDE))
