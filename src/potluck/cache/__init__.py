"""Finding a value in the pool or computing it, the identity of a file, and values as bytes.

Start with `front.py`, whose `get_or_compute` every cached result goes through.
"""
