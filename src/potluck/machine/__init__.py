"""What the operating system offers and allows: Linux calls, forks, and the limits on CPUs and memory.

Each file stands alone; start with `forks.py`. `timeouts.py` and `fault_points.py` are for tests to change.
"""
