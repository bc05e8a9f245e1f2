"""Choosing which of the kernels' CPU paths runs."""

from unittest import mock

from potluck.transforms import kernels


def forced_path(name):
    """A context in which every thread's kernels use this one of `kernels.paths()`."""
    return mock.patch.object(kernels, "path", name)
