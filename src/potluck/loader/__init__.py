"""The `DataLoader`, its iterators, its workers and their batch buffers. It knows nothing of images.

Start with `dataloader.py`, then `iterator.py`. `runtime.py` owns what lasts from one epoch to the next.
"""

from potluck.loader.dataloader import DataLoader

__all__ = ["DataLoader"]
