"""The fetch in progress, and its counters."""
