"""The fetch in progress: its options, counters and profiler, which every layer above shares.

It also tells whether the libraries' code and settings allow a fast path. Start with `fetch.py`.
"""
