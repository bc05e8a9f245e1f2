"""Running the steps of a `Compose`: through their shortcuts, or else as they are. Start with `running.py`."""
