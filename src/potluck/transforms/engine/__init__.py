"""Running a chain of steps through the kernels."""
