"""The hook through which a loader sends its tasks to other machines. `cluster/sender.py` implements it.

The hook through which a worker receives their samples is `SampleReceiver`, in `workers/messages.py`.
"""

from collections.abc import Callable
from typing import Any, Protocol

from potluck.loader.workers.messages import QueuedTask, SampleReceiver, Task, WorkerConfig, WorkerLoad


class TaskSender(Protocol):
    """Has other machines make some samples of a task, and then enqueues the task with those attached.

    Each iterator has its own. `queue` is the descriptor to which the task queue is written.
    """

    @property
    def new_receiver(self) -> Callable[[Any, bool], SampleReceiver]:
        """What a worker calls, with its dataset and whether that is batched, to read the attachments."""

    @property
    def workers(self) -> int:
        """The remote workers that are ready."""

    @property
    def samples(self) -> int:
        """The remote samples that the loader has used since it was made."""

    @property
    def depth(self) -> int:
        """The further batches in flight that keep the remote workers busy."""

    def load(self, config: WorkerConfig) -> None:
        """Take a copy of the dataset. Called just before the local workers start."""

    def start_epoch(self, queue: int, resuming: bool) -> None:
        """Called before an epoch's first task is sent."""

    def check(self, queue: int, task: Task) -> None:
        """Try an epoch's first task on the other machines, once. Raises RuntimeError if none can help."""

    def send(self, task: QueuedTask, indices: Any, epoch: int) -> bool:
        """Return whether the task was taken. If not, the caller enqueues it."""

    def poll(self) -> bool:
        """Exchange messages without waiting. Return whether the tasks that were taken are lost."""

    def record_load(self, load: WorkerLoad) -> None:
        """Record what a local worker has reported with a batch."""

    def record_batch(self, samples: int, elapsed_s: float, waited_s: float, local_workers: int) -> None:
        """Record a batch that was handed out, with the time since the one before."""
