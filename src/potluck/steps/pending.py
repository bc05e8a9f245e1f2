"""Known steps that have been accepted for an image and not yet carried out."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from potluck.steps import levels
from potluck.steps.erasing import Erasure
from potluck.steps.geometry import Move
from potluck.steps.rows import Row
from potluck.steps.tally import Tally
from potluck.steps.view import View, Wrapper

ON_A_TENSOR = "its input is not a Pillow image"


class Reading(NamedTuple):
    """A known step with its parameters read."""

    move: Move | None
    parameters: Hashable = None
    makes_tensor: bool = False
    erase: Erasure | None = None


def read(step: Any, row: Row) -> Reading | str:
    """Or the reason why the kernels can't stand in for the step."""
    if row.move:
        move = row.move(step)
        return move if isinstance(move, str) else Reading(move)
    if row.erase:
        erase = row.erase(step)
        return erase if isinstance(erase, str) else Reading(None, erase=erase)
    if (parameters := row.parameters(step)) is None:
        return "its parameters are not plain numbers"
    return Reading(None, (row.name, type(step).__module__, parameters), row.makes_tensor)


class Pending:
    def __init__(self, view: View, tally: Tally, counted: bool = False) -> None:
        """`counted` is whether the view's owner counts the kernel's run."""
        self._view, self._counted = view, counted
        self._tally = tally
        self._levels: list[Any] = []
        self._parameters: list[Hashable] = []
        self._erasures: tuple[tuple[Any, Erasure], ...] = ()  # They come last, and draw when they are run.

    def add(self, step: Any, reading: Reading) -> str | None:
        """Take the step on, making its random draws now; or say why not, having done nothing."""
        move, parameters, makes_tensor, erase = reading
        if (move is not None or makes_tensor) == bool(self._levels):
            return ON_A_TENSOR if self._levels else "its input is not a tensor"
        if move is not None:
            return move(self._view)
        if erase is not None:
            self._erasures += ((step, erase),)
            return None
        if self._erasures:
            return "it follows an erasure"
        self._levels.append(step)
        self._parameters.append(parameters)
        return None

    @property
    def size(self) -> int:
        """Of the result so far, taking a tensor for one of floats."""
        return self._view.height * self._view.width * self._view.channels * (4 if self._levels else 1)

    def finish(self, outlet: levels.Outlet | None = None, wrap: Wrapper | None = None) -> Any:
        result = self._to_tensor(outlet) if self._levels else self._view.to_image(wrap)
        self._tally.fused += self._view.kernel_ran and not self._counted
        for refusal in self._view.refusals:
            self._tally.leave(*refusal)
        return result

    def _to_tensor(self, outlet: levels.Outlet | None) -> Any:
        view = self._view
        # The library's strides for a side of one pixel follow no pattern that is worth imitating.
        if min(view.height, view.width) > 1 and (
            table := levels.table_for(view.mode, self._levels, tuple(self._parameters))
        ):
            tensor = table.apply(view, outlet)
            for _, erase in self._erasures:
                tensor = erase(tensor)
            return tensor
        value = view.to_image()
        for step in (*self._levels, *(step for step, _ in self._erasures)):
            self._tally.leave(type(step).__name__, "no kernel gives this type or shape")
            value = step(value)
        return value
