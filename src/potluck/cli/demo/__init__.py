"""`potluck demo`, and the group of timed jobs that the benchmarks also use. Start with `command.py`."""
