"""Images and tensors whose operations are recorded, and run later in one kernel. Start with `view.py`."""
