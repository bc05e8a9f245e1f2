"""One rule for each known step: how to read its options, and its operation. Start with `table.py`."""
