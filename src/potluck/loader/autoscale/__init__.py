"""Choosing workers and prefetch for `num_workers="auto"`."""
