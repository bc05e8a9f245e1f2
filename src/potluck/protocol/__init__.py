"""Frames on a socket, and the messages between clients and the server. Knows nothing of what they cause."""
