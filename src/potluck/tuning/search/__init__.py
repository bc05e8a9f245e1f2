"""Choosing workers and prefetch depth: measurements in, the next setting out. Runs no loader itself."""
