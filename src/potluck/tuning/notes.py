"""What a user should know about a result, beyond its figures."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader as TorchLoader

from potluck.machine.sizes import format_size
from potluck.tuning.search.history import Trial
from potluck.tuning.trials import copies
from potluck.tuning.trials.conditions import TrialConditions

_GROWING = 20e6  # Bytes a second for each worker.
_COSTLY_START = 0.1  # Of an epoch.
_STARVED = 0.1  # Of the trainer's time.


def about(
    best: Trial, loader: TorchLoader[Any], conditions: TrialConditions, has_step: bool
) -> Iterator[str]:
    yield conditions.describe()
    if copies.is_stream(loader):
        yield "An IterableDataset's output depends on the number of workers, so that was left as it is."
    if conditions.needs_workers:
        yield f"It was only tried with workers. {conditions.needs_workers}"
    if dropped := copies.dropped_arguments(loader, best.setting):
        yield f"Without workers, leave out {', '.join(['prefetch_factor', *dropped])}."
    if has_step and best.waited > _STARVED:
        yield f"No setting kept the step fed: it still waits for {best.waited:.0%} of the time."
    if (growth := conditions.growth.get(best.setting, 0.0)) > _GROWING * max(1, best.num_workers):
        yield (
            f"Memory was still growing by {format_size(growth)} a second when the trial ended, so an "
            "epoch may need more. Longer trials would show where it stops."
        )
    if best.num_workers and conditions.epoch_batches and not loader.persistent_workers:
        epoch_s = conditions.epoch_batches * conditions.batch_samples / best.rate
        first_batch_s = best.num_workers * conditions.batch_samples / best.rate
        if best.startup_s - first_batch_s > _COSTLY_START * epoch_s:
            yield f"An epoch takes {epoch_s:.2g} s, so start-up matters. Try persistent_workers=True."
