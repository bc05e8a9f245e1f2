"""Running trials of a loader, for `potluck.tune`. What to try next is decided in `potluck.tuning`."""

from potluck.trials.tuner import tune

__all__ = ["tune"]
