"""The `DataLoader`, its epochs, its workers and their batch buffers. Knows nothing of images."""

from potluck.loader.dataloader import DataLoader

__all__ = ["DataLoader"]
