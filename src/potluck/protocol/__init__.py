"""The messages between clients and the server, and their framing on a socket.

Start with `messages.py`. A message's class name is its tag on the wire.
"""
