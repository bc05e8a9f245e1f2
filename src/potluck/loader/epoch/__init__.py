"""An epoch's indices, seeds and progress."""
