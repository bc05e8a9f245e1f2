"""What a loader remembers of its epochs, in order to save a state or to resume from one."""

import contextlib
import copy
import weakref
from collections.abc import Iterator
from typing import Any

from potluck.loader.epoch.plan import JobSeed
from potluck.loader.epoch.progress import Progress
from potluck.loader.epoch.sampler_reader import SamplerRestorer
from potluck.loader.state.loaded_states import LoadedState, is_hugging_face
from potluck.loader.state.saved import LoaderState
from potluck.protocol.messages import Round


class EpochHistory:
    """A loader's resume state: its epoch count, its current epoch, and a state that is yet to apply."""

    def __init__(self) -> None:
        self.seed: JobSeed | None = None
        self.progress: Progress | None = None  # Of the epoch that a state would describe.
        self._interrupted: Progress | None = None  # An epoch that was running when that one took over.
        self.pending: LoaderState | None = None  # Loaded, for the next iterator.
        self.samplers = SamplerRestorer()
        self.stream_state: LoadedState | None = None  # A resumed stream's, for the epochs without workers.

    def next_seed(self, base_seed: int) -> JobSeed:
        """Count another epoch, and return the job's seed, which is the first epoch's base seed."""
        self.seed = self.seed or JobSeed(base_seed)
        self.seed.epoch += 1
        return self.seed

    def load(self, state: LoaderState) -> None:
        """Have the next iterator go on from the state."""
        self.seed, self.pending, self.progress = None, state, None
        if state.job_seed is not None:
            again, round_ = state.place is not None, Round(*state.round) if state.round else None
            self.seed = JobSeed(state.job_seed, state.epoch - again, round_, again and round_ is not None)

    def finish_resuming(self) -> None:
        """Forget the loaded state, since an iterator has caught up with it."""
        if self.seed and self.pending:
            self.seed.epoch += self.pending.peeks
        self.pending = None

    @contextlib.contextmanager
    def kept_on_error(self) -> Iterator[None]:
        """Keep the loaded state for the next iterator, if this one fails after it has caught up."""
        pending, seed = self.pending, copy.copy(self.seed)
        try:
            yield
        except BaseException:
            if pending is not None:
                self.pending, self.seed, self.progress = pending, seed, None
            raise

    def follow(self, iterator: Any, progress: Progress) -> None:
        """Make this the epoch that a state describes, since it has begun or has handed out a batch."""
        if (last := self.progress) and last.is_running:
            self._interrupted = last
            if last.tracker and is_hugging_face(last.tracker.dataset):
                last.tracker.dataset = None  # Its state is that of its newest iterator.
        self.progress, progress.iterator = progress, weakref.ref(iterator, self._note_drop)

    def _note_drop(self, iterator: weakref.ref[Any]) -> None:
        """Go back to the running epoch after a peek: an iterator that is dropped before it has got as far."""
        if (peek := self.progress) and peek.iterator is iterator:
            running, self._interrupted = self._interrupted, None
            if running and running.is_running and not peek.finished:
                self.progress = running if peek.delivered <= max(running.delivered, 1) else peek
