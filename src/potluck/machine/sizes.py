"""Amounts of memory, as people type and read them."""

import functools
import re
from typing import NamedTuple

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(%|([kmgt])(i?)(b|bytes?)?|b|bytes?)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"^(\d+),(\d{1,2})(?!\d)")
_THOUSANDS = re.compile(r"(?<=\d)[,_](?=\d{3}(?!\d))")
_SMALLEST_WITHOUT_UNIT = 1_000_000
_EXAMPLES = "Give a size such as 8G, 8GiB, 1.5GB or 200MB, or a share of the available memory such as 25%."


class Size(NamedTuple):
    """A number of bytes, or a percentage of the available memory."""

    amount: float
    percent: bool = False

    def of(self, available: int) -> int:
        return int(available * self.amount / 100 if self.percent else self.amount)

    def __str__(self) -> str:
        return f"{self.amount:g}%" if self.percent else f"{self.amount:.0f} bytes"


@functools.lru_cache  # The variables are read for each epoch.
def parse_size(text: str, name: str) -> Size:
    """Parse a size. `GB` counts in thousands; `GiB` and `G` count in 1,024s, as in Docker and Slurm."""
    typed = text.strip().lower().replace("\N{NO-BREAK SPACE}", " ")
    # "1,500GB" is 1.5 in some countries and 1,500 in others.
    if not re.match(r"\d+,\d{3}\s*[gt]", typed):
        typed = _THOUSANDS.sub("", _DECIMAL_COMMA.sub(r"\1.\2", typed))
    match = _SIZE.fullmatch(typed) if len(typed) < 40 else None
    if not match:
        raise ValueError(f"{name}={text!r} is not a size. {_EXAMPLES}")
    number, unit, prefix, binary, suffix = float(match[1]), match[2], match[3], match[4], match[5]
    if unit == "%":
        if number > 100:
            raise ValueError(f"{name}={text!r} is more than all of the memory. {_EXAMPLES}")
        return Size(number, percent=True)
    if unit is None and 0 < number < _SMALLEST_WITHOUT_UNIT:
        raise ValueError(f"{name}={text!r} has no unit. {_EXAMPLES}")
    if prefix:
        number *= (1000 if suffix and not binary else 1024) ** ("kmgt".index(prefix) + 1)
    return Size(int(number))


def format_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
