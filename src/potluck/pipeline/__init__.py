"""Lazy images: recording what a dataset does to a Pillow image, and carrying it out when pixels are needed.

Start with `storage.py`, which records, and `runner.py`, which computes. `chains/` runs a `Compose`.
"""
