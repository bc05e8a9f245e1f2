"""Known steps that have been accepted for an image and not yet carried out."""

from typing import Any

from PIL import Image

from potluck.steps import levels
from potluck.steps.known import Row
from potluck.steps.tally import Tally
from potluck.steps.view import Loader, View

ON_A_TENSOR = "its input is not a Pillow image"


class Pending:
    def __init__(self, image: Image.Image, load: Loader, tally: Tally) -> None:
        self._view = View(image, load)
        self._tally = tally
        self._levels: list[Any] = []
        self._parameters: list[object] = []

    def add(self, step: Any, row: Row) -> str | None:
        """Take the step on, making its random draws now; or say why not, having done nothing."""
        if bool(row.move or row.makes_tensor) == bool(self._levels):
            return ON_A_TENSOR if self._levels else "its input is not a tensor"
        if row.move:
            return row.move(step, self._view)
        if (parameters := row.parameters(step)) is None:
            return "its parameters are not plain numbers"
        self._levels.append(step)
        self._parameters.append((type(step), parameters))
        return None

    def finish(self, outlet: levels.Outlet | None = None) -> Any:
        result = self._to_tensor(outlet) if self._levels else self._view.to_image()
        self._tally.fused += self._view.kernel_ran
        return result

    def _to_tensor(self, outlet: levels.Outlet | None) -> Any:
        view = self._view
        # The library's strides for a side of one pixel follow no pattern that is worth imitating.
        if min(view.height, view.width) > 1 and (
            table := levels.table_for(view.mode, self._levels, tuple(self._parameters))
        ):
            return table.apply(view, outlet)
        value = view.to_image()
        for step in self._levels:
            self._tally.leave(type(step).__name__, "no kernel gives this type or shape")
            value = step(value)
        return value
