"""Running a user's script to get at its loaders, for `tune` and `verify`. Start with `capture.py`."""
