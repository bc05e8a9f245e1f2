"""Choosing the next setting from the trials so far. It runs no loader. Start with `strategies.py`."""
