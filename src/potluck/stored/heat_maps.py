"""The rates that the last few tunings measured, for a report's heat map.

Nothing depends on them, so a file that can't be read or written is passed over in silence.
"""

import contextlib
import os
from pathlib import Path
from typing import Annotated

import msgspec

_FILE, _MOST = "heat-maps.json", 16


class Cell(msgspec.Struct, frozen=True, array_like=True):
    """One setting's rate in a heat map."""

    workers: int
    prefetch_factor: int  # 0 without workers.
    rate: Annotated[float, msgspec.Meta(ge=0, le=1e18)]  # 0 for a setting that was stopped.
    chosen: bool


class HeatMap(msgspec.Struct, frozen=True):
    """The rates that one tuning measured."""

    key: tuple[str, int, int]  # The dataset's class and length, and the batch size.
    at: Annotated[float, msgspec.Meta(ge=0, le=1e11)]
    cells: list[Cell]


def axes_of(cells: list[Cell]) -> tuple[list[int], list[int]]:
    """Return a heat map's rows (numbers of workers) and columns (prefetch factors)."""
    depths = sorted({cell.prefetch_factor for cell in cells if cell.prefetch_factor})
    return sorted({cell.workers for cell in cells}), depths or [1]


def read_heat_maps(home: Path) -> list[HeatMap]:
    """Return the stored heat maps, the newest last."""
    try:
        return msgspec.json.decode((home / _FILE).read_bytes(), type=list[HeatMap])
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return []


def store_heat_map(home: Path, heat_map: HeatMap) -> None:
    kept = [*(other for other in read_heat_maps(home) if other.key != heat_map.key), heat_map][-_MOST:]
    draft = (home / _FILE).with_suffix(f".{os.getpid()}")
    with contextlib.suppress(OSError):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(msgspec.json.encode(kept))
            draft.replace(home / _FILE)
        finally:
            draft.unlink(missing_ok=True)
