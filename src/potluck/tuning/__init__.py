"""`potluck.tune`: a search for the best workers and prefetch, and the trials that it runs."""
