"""An epoch's tasks: their indices, seeds and replacements, and which of them have been handed out.

Start with `plan.py`, then `progress.py`. `history.py` has what lasts across epochs.
"""
