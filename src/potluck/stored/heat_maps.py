"""The rates that the last few tunings measured, for a report's heat map.

Nothing depends on them, so a file that can't be read or written is passed over in silence.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from potluck.tuning.search.history import Trial

_MOST = 16


class Cell(msgspec.Struct, frozen=True, array_like=True):
    workers: int
    prefetch_factor: int  # 0 without workers.
    rate: Annotated[float, msgspec.Meta(ge=0, le=1e18)]  # 0 for a setting that was stopped.
    chosen: bool


class Surface(msgspec.Struct, frozen=True):
    key: tuple[str, int, int]  # The dataset's class and length, and the batch size.
    at: Annotated[float, msgspec.Meta(ge=0, le=1e11)]
    cells: list[Cell]


def cells_of(summaries: Iterable[Trial], best: Trial) -> list[Cell]:
    return [
        Cell(
            int(one.num_workers), int(one.prefetch_factor or 0), float(one.rate), one.setting == best.setting
        )
        for one in summaries
    ]


class Surfaces:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "heat-maps.json"

    def read(self) -> list[Surface]:
        """The newest last."""
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=list[Surface])
        except (OSError, ValueError, RecursionError, msgspec.DecodeError):
            return []

    def add(self, surface: Surface) -> None:
        kept = [*(other for other in self.read() if other.key != surface.key), surface][-_MOST:]
        draft = self._path.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                draft.write_bytes(msgspec.json.encode(kept))
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)
