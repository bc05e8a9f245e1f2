"""Running a chain of steps through the kernels. Start with `chain.py`; the other runners speed it up."""
