"""The shared memory that holds values by key. Knows nothing of sockets, jobs or images.

`layout` says where everything lies and who writes it, `owner` is the server's side and `member` a worker's.
"""
