"""Every patch of a library. The patches do nothing outside a Potluck fetch. Knows nothing of sockets."""
