"""The searches. Each yields the setting to try next, and expects that trial in the history when it resumes.

The most informative trials come first, so the caller may stop at any point and take `history.best()`.
"""

import math
from collections.abc import Generator, Iterator

from potluck.stored.tunings import Setting
from potluck.tuning.search.history import TIE, Trial, TrialHistory, cost
from potluck.tuning.search.space import SearchSpace

_STRIDE, _SHORT_STRIDE = 1.5, 1.12
_RESOLUTION = 1.04  # Counts closer than this can't be told apart in a short trial.
_BUSY = 0.97  # Of the CPUs.
_MOST_RUNS, _MOST_NOISY_RUNS = 3, 5
_MOST_REPEATS = 16
_LEAST_UNCERTAINTY = 0.01  # Runs differ by this much even when each is steady in itself.
_CONFIDENCE = 2.0  # In standard errors.

_Decision = Generator[Setting, None, bool]  # Yields the trials that it needs, and returns yes or no.


def grid(space: SearchSpace, history: TrialHistory) -> Iterator[Setting]:
    """Yield every setting, as DPT does, except those beyond one that ran out of memory."""
    history.references = space.references
    yield from _untried(history, *space.references, *space.grid())
    history.explored = True
    yield from _repeat_close_calls(history)


def fast(
    space: SearchSpace, history: TrialHistory, guess: Setting, stored: Setting | None = None
) -> Iterator[Setting]:
    """Climb from `guess` to where the rate levels off, then come down to the cheapest setting that ties."""
    search = _FastSearch(space, history)
    start = space.nearest(stored.workers, stored.prefetch_factor) if stored else guess
    history.references = space.references
    yield from _untried(history, start, *space.references)
    if stored and (yield from search.confirm(start, guess)):
        history.explored = history.confirmed = True
        return
    yield from search.explore(guess)
    history.explored = True
    yield from _repeat_close_calls(history)
    if history.cheapest_tie() != search.choice:  # A lucky or unlucky run had misled it.
        yield from search.explore(guess)
        yield from _repeat_close_calls(history)


def _untried(history: TrialHistory, *settings: Setting) -> Iterator[Setting]:
    return (one for one in settings if not history.runs(one) and not history.is_too_large(one))


def _uncertainty(trial: Trial, history: TrialHistory) -> float:
    return max(trial.spread, _LEAST_UNCERTAINTY * trial.rate / math.sqrt(history.runs(trial.setting)))


def _repeat_close_calls(history: TrialHistory) -> Iterator[Setting]:
    for _ in range(_MOST_REPEATS):
        if not (close := _close_calls(history)):
            return
        yield min(close, key=lambda trial: (history.runs(trial.setting), -trial.rate)).setting


def _close_calls(history: TrialHistory) -> list[Trial]:
    """Return the settings for which another run could change the answer."""
    best, answer, tie_score = history.cheapest_tie(), history.best(), history.tie_score()
    if best is None or answer is None:
        return []

    def is_close(trial: Trial) -> bool:
        margin = _CONFIDENCE * math.hypot(_uncertainty(trial, history), _uncertainty(best, history))
        if cost(trial.setting) < cost(best.setting):
            return trial.rate + margin >= tie_score
        return (trial.rate + margin) * (1 - TIE) > best.rate

    rivals = sorted((t for t in history.usable() if t != best and is_close(t)), key=lambda t: -t.rate)
    cheaper = [trial for trial in rivals if cost(trial.setting) < cost(best.setting)]
    candidates = [best, *rivals[:2], *cheaper[:1]] if rivals else []
    if answer != best:  # A reference measured faster, which may have been luck.
        candidates += [best, *(one for one in history.usable() if one.setting in history.references)]
    return [trial for trial in candidates if history.runs(trial.setting) < _most_runs(trial)]


def _most_runs(trial: Trial) -> int:
    return _MOST_NOISY_RUNS if trial.spread > TIE * trial.rate else _MOST_RUNS


class _FastSearch:
    def __init__(self, space: SearchSpace, history: TrialHistory) -> None:
        self._space, self._history = space, history
        self.choice: Trial | None = None

    def confirm(self, stored: Setting, guess: Setting) -> _Decision:
        """Decide whether the stored setting holds: a larger one is no faster, and a smaller one is slower."""
        space, history = self._space, self._history
        larger = space.nearest(_more(stored.workers), 2 * (stored.prefetch_factor or 1))
        if history.is_too_large(stored) or stored.workers == 0:
            larger = guess
        fewer = min(stored.workers - 1, round(stored.workers / _STRIDE))
        yield from _untried(history, larger, space.nearest(fewer, stored.prefetch_factor))
        if (best := history.best()) and best.setting != stored and history.rate(stored):
            yield from (stored, best.setting)
        return (best := history.best()) is not None and best.setting == stored

    def explore(self, guess: Setting) -> Iterator[Setting]:
        yield from _untried(self._history, guess)
        yield from self._find_one_that_fits()
        if self._history.fastest() is None:
            return
        if self._stalls(self._fastest()):
            yield from self._deepen()  # Samples differ much in cost, or the machine is busy.
        yield from self._add_workers()
        if (yield from self._deepen()):
            yield from self._add_workers()
        yield from self._trim_workers()
        yield from self._try_without_workers()
        yield from self._trim_prefetch()
        self.choice = self._history.cheapest_tie()

    def _fastest(self) -> Setting:
        fastest = self._history.fastest()
        return fastest.setting if fastest else self._space.baseline

    def _cheapest(self) -> Setting:
        best = self._history.cheapest_tie()
        return best.setting if best else self._space.baseline

    def _is_fed(self) -> bool:
        fastest = self._history.fastest()
        return fastest is not None and fastest.is_fed

    def _is_steady(self, setting: Setting) -> bool:
        """Whether a setting's rate is steady. If not, a cheaper setting could tie with it only by luck."""
        trial = self._history.summary(setting)
        return trial is not None and not trial.is_unsteady

    def _stalls(self, setting: Setting) -> bool:
        """Whether workers wait behind slow samples. The sign is an unsteady rate with CPUs to spare."""
        trial = self._history.summary(setting)
        return bool(trial and trial.is_unsteady and trial.cpu < _BUSY * self._space.cpus)

    def _find_one_that_fits(self) -> Iterator[Setting]:
        workers = self._space.baseline.workers
        while self._history.fastest() is None:
            yield from _untried(self._history, self._space.nearest(workers, 1))
            if not workers:
                return
            workers //= 2

    def _gains(self, setting: Setting, over: Setting) -> _Decision:
        """Decide whether `setting` is faster than `over`.

        A wrong "no" ends the climb, so a near miss runs again, and if `over` stalls, doubt counts as "yes".
        """
        history = self._history
        yield from _untried(history, setting)
        trial, needed = history.summary(setting), history.rate(over) * (1 + TIE)
        if trial and (other := history.summary(over)) and self._stalls(over):
            margin = _CONFIDENCE * math.hypot(trial.spread, other.spread)
            return trial.rate + margin > needed and not trial.stopped
        if trial and history.runs(setting) == 1 and trial.rate < needed < trial.rate + trial.spread:
            yield setting
        return history.rate(setting) > needed

    def _add_workers(self) -> Iterator[Setting]:
        current = self._fastest()
        deep = self._space.nearest(current.workers, self._space.most_prefetch)
        if self._stalls(current) and self._history.rate(deep):
            current = deep
        while not self._is_fed() and (larger := self._next_above(current)):
            if larger.workers < current.workers * _SHORT_STRIDE:  # Noise could hide what it gains.
                yield from _untried(self._history, larger)
            elif not (yield from self._gains(larger, current)) and not self._history.is_too_large(larger):
                return
            current = current if self._history.is_too_large(larger) else larger

    def _next_above(self, current: Setting) -> Setting | None:
        """Return a setting with more workers, at most halfway to where memory ran out, or less prefetch."""
        space, workers = self._space, current.workers
        limit = self._fewest_too_large(current)
        if limit is None:
            more = max(1, 2 * workers) if self._stalls(current) else _more(workers)
            return space.nearest(more, current.prefetch_factor) if workers < space.most_workers else None
        if limit > max(workers + 1, workers * (1 + TIE)):
            further = max(_more(workers), math.isqrt(workers * limit))
            return space.nearest(min(further, (workers + limit) // 2), current.prefetch_factor)
        shallower = space.nearest(limit, 1)
        return None if self._history.is_too_large(shallower) else shallower

    def _fewest_too_large(self, current: Setting) -> int | None:
        """Return the fewest workers known to be too many at the current prefetch factor."""
        counts = range(current.workers + 1, self._space.most_workers + 1)
        settings = (self._space.nearest(count, current.prefetch_factor) for count in counts)
        return next((setting.workers for setting in settings if self._history.is_too_large(setting)), None)

    def _deepen(self) -> _Decision:
        """Decide whether the deepest prefetch that fits is faster, as when samples differ much in cost."""
        current, prefetch = self._fastest(), self._space.most_prefetch
        while current.workers and prefetch > (current.prefetch_factor or 0) and not self._is_fed():
            deeper = Setting(current.workers, prefetch)
            if (yield from self._gains(deeper, current)):
                return True
            if not self._history.is_too_large(deeper):
                break
            prefetch //= 2
        return False

    def _trim_workers(self) -> Iterator[Setting]:
        """Bisect between the cheapest setting that ties and the nearest below it that doesn't."""
        while (best := self._cheapest()).workers > self._space.fewest_workers and self._is_steady(best):
            slower = self._most_known_slower(best)
            if best.workers <= max(slower + 1, slower * _RESOLUTION):
                break
            workers = max((slower + best.workers) // 2, best.workers // 2)
            fewer = self._space.nearest(workers, best.prefetch_factor)
            if self._history.runs(fewer) or self._history.is_too_large(fewer):
                break
            yield fewer

    def _most_known_slower(self, best: Setting) -> int:
        """Return the most workers below `best` that were tried with at least its prefetch factor."""
        depth = best.prefetch_factor or 0
        alike = [t.num_workers for t in self._history.usable() if (t.prefetch_factor or depth) >= depth]
        return max((workers for workers in alike if workers < best.workers), default=-1)

    def _try_without_workers(self) -> Iterator[Setting]:
        """Try no workers if they add little, as when passing a batch costs more than making it."""
        space, history = self._space, self._history
        best = history.cheapest_tie()
        if best and not space.fewest_workers and (best.num_workers <= 2 or best.cpu <= 2):
            yield from _untried(history, Setting(0, None))

    def _trim_prefetch(self) -> Iterator[Setting]:
        while ((best := self._cheapest()).prefetch_factor or 0) > 1 and self._is_steady(best):
            shallower = Setting(best.workers, (best.prefetch_factor or 0) // 2)
            if self._history.runs(shallower):
                return
            yield shallower


def _more(workers: int) -> int:
    return max(workers + 1, round(workers * _STRIDE))
