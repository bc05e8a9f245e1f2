"""The known steps, and running a chain of them through the kernels. Knows nothing of processes."""
