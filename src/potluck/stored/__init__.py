"""The files that Potluck keeps in its home folder.

Start with `tunings.py`, whose format later releases must go on reading.
"""
