"""What the operating system offers and allows. Knows nothing of the packages above it."""
