"""Limits that several parts of the loader agree on. It imports no torch, since the controller must not."""

MOST_DEPTH = 1024  # Batches in flight under `num_workers="auto"`.
