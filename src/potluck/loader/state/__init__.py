"""The parts of a saved state: the generators, the workers' checkpoints and the user's own states.

Start with `saved.py`, which has the format. `loader/resume.py` takes and loads a whole state.
"""
