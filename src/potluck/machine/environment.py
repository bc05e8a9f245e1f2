"""Reading settings from the environment."""

import os

from potluck.machine.sizes import Size, parse_size


def typed(name: str) -> str:
    """A variable without the spaces and quotes that `.env` files and Docker's `--env-file` leave in."""
    return os.environ.get(name, "").strip().strip("\"'").strip()


def pool_memory() -> Size | None:
    value = typed("POTLUCK_MEMORY")
    return parse_size(value, "POTLUCK_MEMORY") if value else None
