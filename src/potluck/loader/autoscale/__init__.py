"""Choosing the workers and the prefetch depth for `num_workers="auto"`.

Read `controller.py` first, which decides. `autoscaler.py` gives it the machine's limits.
"""
