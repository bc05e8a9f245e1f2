"""Turning indices into a batch by running the user's dataset, in a worker or in the trainer.

Start with `fetcher.py`.
"""
