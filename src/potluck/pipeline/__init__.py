"""Running a sample's steps, from the latest cached result."""
