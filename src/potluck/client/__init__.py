"""A job's side of sharing: finding or starting the server, and talking to it. Knows nothing of torch.

Start with `job.py`, which the loader uses, and `store.py`, which its workers use.
"""
