"""Running one trial of a loader."""
