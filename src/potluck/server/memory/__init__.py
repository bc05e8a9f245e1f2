"""Which values stay in the pool, and how much memory it may take. Start with `allocator.py`."""
