"""Fails unless the C extensions were built. They are optional, so nothing else would notice."""

import potluck.seams.baseline._native  # noqa: F401
from potluck.steps import kernels

assert kernels.unavailable() is None, kernels.unavailable()
