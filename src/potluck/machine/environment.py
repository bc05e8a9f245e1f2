"""Reading settings from the environment."""

import os
import re

from potluck.machine.durations import parse_duration
from potluck.machine.sizes import Size, parse_size

CLUSTER = "POTLUCK_RUN_CLUSTER"
DEFAULT_KEEP_S = 120.0
PRELOAD = "POTLUCK_RUN_PRELOAD"

_READ_AHEAD = "POTLUCK_READ_AHEAD"
_ADDRESS = re.compile(r"auto|(ray://)?([\w.-]+|\[[\w:.%]+\]):\d+")


def getenv(name: str) -> str:
    """Return a variable without the spaces and quotes that `.env` files and `docker --env-file` leave."""
    return os.environ.get(name, "").strip().strip("\"'").strip()


def pool_memory() -> Size | None:
    value = getenv("POTLUCK_MEMORY")
    return parse_size(value, "POTLUCK_MEMORY") if value else None


def keep_s() -> float:
    """Return for how long the server is to keep its pool after this job has ended."""
    value = getenv("POTLUCK_KEEP")
    return parse_duration(value, "POTLUCK_KEEP") if value else DEFAULT_KEEP_S


def is_address(text: str) -> bool:
    return bool(_ADDRESS.fullmatch(text.strip()))


def checked_address(name: str, address: object) -> str:
    """Return the address of a running Ray cluster, or raise. Some other words would make Ray start one."""
    if not isinstance(address, str) or not is_address(address):
        raise ValueError(f'{name} must be "auto" or a Ray cluster\'s HOST:PORT, but got {address!r}.')
    return address.strip()


def read_ahead_budget() -> int:
    """Return the bytes that each worker may have read ahead."""
    size = parse_size(getenv(_READ_AHEAD) or "128M", _READ_AHEAD)
    if size.percent:
        raise ValueError(f"{_READ_AHEAD} is a size for each worker, such as 128M or 0, and not a share.")
    return min(int(size.amount), 1 << 60)
