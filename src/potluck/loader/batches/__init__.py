"""A batch's way from a worker to the trainer and its device."""
