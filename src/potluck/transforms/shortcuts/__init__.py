"""Shortcuts: code that makes a torchvision step's draws and records its operations, faster than the step.

A step needs no shortcut to get kernels, since its Pillow calls are recorded. Start with `table.py`.
"""
