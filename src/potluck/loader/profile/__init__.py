"""What a loader measures of itself."""
