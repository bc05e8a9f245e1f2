"""What a loader saves in order to resume."""
