"""Reading ahead for one fetcher: when to start and to stop, and for which samples.

It rests, probes a few samples, and reads ahead if they waited. It then goes on until that stops paying, or
the dataset writes a file, and rests for longer each time.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from potluck.ahead import opens, reads
from potluck.ahead.guesses import Guesses, number_of
from potluck.ahead.probe import Probe
from potluck.ahead.reads import MOST_OPEN, Reads, Sample, Tally
from potluck.context.fetch import Fetch
from potluck.machine.timeouts import timeouts

_PROBE_EVERY_S = 1.0
_SHORTEST_REST_S, _LONGEST_REST_S = 0.25, 60.0
_REVIEW_EVERY = 128  # Samples.
_LEAST_USED = 0.25  # Of the reads. A sample that mixes its file with three random ones still gains.


class ReadAhead:
    """Reads the files of a fetcher's next samples. `each` and `end_batch` go around a batch's samples."""

    def __init__(self, dataset: Any, budget: int) -> None:
        # Returns the indices of the task that waits at a place in the worker's inbox, if there is one.
        self.upcoming: Callable[[int], list[Any] | None] = lambda _: None
        self._guesses, self._reads = Guesses(dataset), Reads(budget)
        self._probe: Probe | None = None
        self._is_on = self._is_remote = False
        self._probe_at, self._rest_s = 0.0 if reads.IS_BUILT and budget else math.inf, 0.0
        self._samples: deque[Sample] = deque()  # The rest of this batch, and then the later tasks.
        self._started = 0  # How many of them have had their reads started.
        self._left = 0  # How many of them are this batch's.
        self._later: deque[list[int | None]] = deque()  # The numbers of each later task.
        self._outer: Sample | None = None  # If a dataset runs a loader.

    def each(self, indices: Any, fetch: Fetch, is_sealed: bool) -> Any:
        """Return the indices. Each one's files are at hand from when it is yielded until the next is."""
        if type(indices) is not list or not (self._later or self._is_due()):
            return indices
        numbers = list(map(number_of, indices))  # Comparing them runs no code of the user's.
        if not (self._later and self._later.popleft() == numbers and self._reads.is_sealed == is_sealed):
            self.forget_tasks()
            self._samples.extend(Sample(number, self._reads) for number in numbers)
        self._left, self._outer, self._reads.is_sealed = len(numbers), opens.current.sample, is_sealed
        return self._each(indices, fetch)

    def end_batch(self) -> None:
        """Drop what is left of the batch's reads, as after an exception."""
        while self._left:
            self._end_sample()

    def forget_tasks(self) -> None:
        """Between two batches, drop all that was read for later tasks, since those may never come."""
        self._drop_reads()
        self._samples.clear()
        self._later.clear()

    @property
    def rests_until(self) -> float:
        """When the next probe is due, which is at once while it reads ahead."""
        return 0.0 if self._is_on else self._probe_at

    def go_on_resting(self, until: float) -> None:
        """Take over an earlier reader's rest, so that short epochs are not each probed."""
        self._probe_at = max(self._probe_at, min(until, time.monotonic() + _PROBE_EVERY_S))

    def _is_due(self) -> bool:
        return self._is_on or time.monotonic() >= self._probe_at

    def _each(self, indices: list[Any], fetch: Fetch) -> Iterator[Any]:
        for index in indices:
            if not self._left:  # The dataset has added to the list.
                yield index
                continue
            opens.current.sample = self._samples[0]
            if self._is_on:
                yield from self._read_ahead(index, fetch)
            elif self._is_due():
                yield from self._probed(index, fetch)
            else:
                yield index
                self._end_sample()

    def _end_sample(self) -> Sample:
        opens.current.sample, sample = self._outer, self._samples.popleft()
        self._left, self._started = self._left - 1, max(self._started - 1, 0)
        sample.close()
        return sample

    def _probed(self, index: Any, fetch: Fetch) -> Iterator[Any]:
        probe = self._probe = self._probe or Probe()
        probe.start()
        yield index
        probe.stop(self._end_sample())
        if probe.verdict is not None:
            self._probe, self._probe_at = None, time.monotonic() + _PROBE_EVERY_S
        if probe.verdict:
            reads.install_hooks(opens.opener_for)
            self._is_on, self._is_remote, self._reads.tally = True, probe.is_remote, Tally()
            for sample in probe.samples:
                self._learn(sample, fetch)

    def _read_ahead(self, index: Any, fetch: Fetch) -> Iterator[Any]:
        counters, tally = fetch.counters, self._reads.tally
        self._start_reads(fetch)
        used, made, reused = tally.used, counters.decoded + counters.computed, counters.reused
        yield index
        self._learn(self._end_sample(), fetch)
        counters.read_ahead += tally.used - used
        counters.reads_queued += (tally.used - used) * self._reads.pace.is_queueing
        tally.samples += 1
        tally.pooled += counters.reused > reused and counters.decoded + counters.computed == made
        if self._reads.has_written():
            self._stop(fetch, "the dataset writes files, or starts programs")
        elif tally.samples >= _REVIEW_EVERY:
            self._review(tally, fetch)

    def _start_reads(self, fetch: Fetch) -> None:
        while len(self._samples) < MOST_OPEN and (indices := self.upcoming(len(self._later))) is not None:
            self._later.append(numbers := list(map(number_of, indices)))
            self._samples.extend(Sample(number, self._reads) for number in numbers)
        if not self._started or self._reads.has_written():  # Between two samples, as `collate_fn` may.
            self._drop_reads()
            self._reads.prepare()
        while self._started < min(len(self._samples), MOST_OPEN) and self._reads.has_room(1):
            sample = self._samples[self._started]
            paths = self._guesses.files(sample.number, fetch.store)
            if self._started and not self._reads.has_room(len(paths)):
                return
            self._started += 1
            sample.start(paths)

    def _drop_reads(self) -> None:
        while self._started:
            self._started -= 1
            self._samples[self._started].close()

    def _learn(self, sample: Sample, fetch: Fetch) -> None:
        if sample.whole:
            fetch.counters.unforeseen += not sample.is_guessed
            if self._guesses.learn(sample.number, sample.whole, fetch.store):
                self._drop_reads()  # They start again, with the new rule.

    def _review(self, tally: Tally, fetch: Fetch) -> None:
        self._reads.tally = Tally()
        if not tally.ended:  # It is only learning the paths. A probe tells whether that is still worthwhile.
            self._is_on, self._probe_at = False, 0.0
            self._drop_reads()
        elif tally.used < _LEAST_USED * tally.ended:
            self._stop(fetch, "the samples open other files than were expected, or the files are changing")
        elif timeouts.slow_read_s and not self._pays(tally):
            self._stop(fetch, None)
        else:
            self._rest_s = 0.0

    def _pays(self, tally: Tally) -> bool:
        """On a local disk, a file whose result is pooled would not be read at all."""
        is_needed = self._is_remote or 2 * tally.pooled <= tally.samples
        return is_needed and tally.saved_s >= tally.used * timeouts.slow_read_s / 2

    def _stop(self, fetch: Fetch, reason: str | None) -> None:
        """Drop every read, and rest. After a first reason, such as one line of a log, it probes at once."""
        if reason:
            fetch.counters.leave("reading ahead", reason)
        self._is_on = False
        self._probe_at = time.monotonic() + (self._rest_s if reason else max(self._rest_s, _PROBE_EVERY_S))
        self._rest_s = min(max(2 * self._rest_s, _SHORTEST_REST_S), _LONGEST_REST_S)
        self._drop_reads()
