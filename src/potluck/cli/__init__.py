"""The `potluck` command. Start with `commands.py`, which declares each command and its options.

It starts without torch; only `tune`, `verify` and the demo's jobs import it.
"""

from potluck.cli.commands import main

__all__ = ["main"]
