"""Fails unless the C extensions were built. They are optional, so nothing else would notice."""

import potluck.decode.ffmpeg_log._native

import potluck.ahead._native
import potluck.decode.jpeg._native
import potluck.loader.fetch.stacks._native  # noqa: F401
from potluck.transforms import kernels

assert kernels.unavailable() is None, kernels.unavailable()
