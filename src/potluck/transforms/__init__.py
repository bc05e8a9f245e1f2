"""The known steps of torchvision and timm, run through C kernels that give the library's exact results.

Start with `rules/table.py`, the list of steps, and then `engine/chain.py`, which runs a chain of them.
"""
