"""What a loader measures of itself, for `explain()` and `potluck report`.

Start with `recorder.py`.
"""
