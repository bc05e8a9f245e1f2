"""Running and timing one trial of a loader, in a process of its own. Start with `runner.py`."""
