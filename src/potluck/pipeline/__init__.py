"""Running a dataset's chain of steps, starting from the latest result that the pool holds.

Start with `cached_run.py`. `folder_source.py` and `repeats.py` are the fast paths for `ImageFolder` and for
small images, and `sealing.py` recognises the datasets that run no user code.
"""
