"""A batch's way from a worker to the trainer and its device.

Read `buffers.py` first, for the shared memory that batches travel in. A batch is stacked there
(`stacking.py`), sent (`packing.py`), and copied to the device (`transfer.py`).
"""
