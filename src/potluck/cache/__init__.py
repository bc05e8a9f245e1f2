"""Finding a value in the pool or computing it, and the identity of a file."""
