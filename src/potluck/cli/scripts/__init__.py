"""Running a user's script to get at its loaders."""
