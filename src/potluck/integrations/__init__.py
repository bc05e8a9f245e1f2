"""Potluck in programs that don't name it: `install`, `potluck run`'s side in the program, and frameworks.

Start with `installing.py`. Every Python that such a program starts imports this package, so torch is imported
only where it is in use.
"""

from potluck.integrations.installing import install

__all__ = ["install"]
