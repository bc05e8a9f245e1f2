"""Turning indices into a batch."""
