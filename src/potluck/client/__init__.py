"""Finding or starting the server, and talking to it. Knows nothing of torch."""
