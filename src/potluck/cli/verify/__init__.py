"""`potluck verify`: a script's loaders through torch and Potluck, from one seed. Start with `compare.py`."""
