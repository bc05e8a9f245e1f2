"""Reading a worker's next files while it works on the present one, where the storage is slow.

Start with `reader.py`. `guesses.py` says which files, `pace.py` how many at once, `reads.py` whether a read
may be used, and `opens.py` hands it to the dataset. A wrong guess costs a read, and never changes a sample.
"""
