"""`potluck demo`."""
