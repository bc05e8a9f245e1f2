"""`potluck.tune`: a search for the best workers and prefetch factor, and the trials that it runs.

Start with `tuner.py`, which joins `search` (what to try) to `trials` (running it).
"""
