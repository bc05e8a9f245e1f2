"""Known steps that have been accepted for an image and not yet carried out."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from PIL import Image

from potluck.steps import levels
from potluck.steps.geometry import Move
from potluck.steps.known import Row
from potluck.steps.tally import Tally
from potluck.steps.view import Loader, View, Wrapper

ON_A_TENSOR = "its input is not a Pillow image"


class Reading(NamedTuple):
    """A known step with its parameters read."""

    move: Move | None
    parameters: Hashable = None
    makes_tensor: bool = False


def read(step: Any, row: Row) -> Reading | str:
    """Or the reason why the kernels can't stand in for the step."""
    if row.move:
        move = row.move(step)
        return move if isinstance(move, str) else Reading(move)
    if (parameters := row.parameters(step)) is None:
        return "its parameters are not plain numbers"
    return Reading(None, (row.name, type(step).__module__, parameters), row.makes_tensor)


class Pending:
    def __init__(self, image: Image.Image, load: Loader, tally: Tally) -> None:
        self._view = View(image, load)
        self._tally = tally
        self._levels: list[Any] = []
        self._parameters: list[Hashable] = []

    def add(self, step: Any, reading: Reading) -> str | None:
        """Take the step on, making its random draws now; or say why not, having done nothing."""
        move, parameters, makes_tensor = reading
        if (move is not None or makes_tensor) == bool(self._levels):
            return ON_A_TENSOR if self._levels else "its input is not a tensor"
        if move is not None:
            return move(self._view)
        self._levels.append(step)
        self._parameters.append(parameters)
        return None

    @property
    def size(self) -> int:
        """Of the result so far, taking a tensor for one of floats."""
        return self._view.height * self._view.width * self._view.channels * (4 if self._levels else 1)

    def finish(self, outlet: levels.Outlet | None = None, wrap: Wrapper | None = None) -> Any:
        result = self._to_tensor(outlet) if self._levels else self._view.to_image(wrap)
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
