"""Running trials of a loader, for `potluck.tune`. What to try next is decided in `potluck.tuning`."""
