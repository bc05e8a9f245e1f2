"""The files that Potluck keeps in its home folder."""
