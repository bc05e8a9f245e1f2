"""The shared memory that holds values by key. Knows nothing of sockets, jobs or images.

Start with `layout.py`. `owner.py` is the server's side, and `client.py` a worker's.
"""
