"""The padding options of `RandomCrop`, which v1 and v2 store differently."""

from typing import Any, NamedTuple

from potluck.steps.view import Border, View


class Padding(NamedTuple):
    border: Border | None  # A border of nothing is not None: adding it still drops the image's `info`.
    if_needed: bool
    colour: tuple[int, ...]

    def border_for(self, view: View, height: int, width: int) -> Border | None:
        """What is missing for a crop of this size is added on both sides."""
        if not self.if_needed:
            return self.border
        left, top, right, bottom = self.border or (0, 0, 0, 0)
        down = max(0, height - (top + view.height + bottom))
        across = max(0, width - (left + view.width + right))
        return (left + across, top + down, right + across, bottom + down) if down or across else self.border


_NO_PADDING = Padding(None, False, (0,))


def read_padding(step: Any, v2: bool) -> Padding | None:
    """None unless the step adds plain borders of one colour, or nothing."""
    if step.padding is None and not step.pad_if_needed:
        return _NO_PADDING
    if step.padding_mode != "constant" or (v2 and list(step._fill) != ["others"]):
        return None
    colour = _colour(step._fill["others"] if v2 else step.fill)
    border = None if step.padding is None else _border(step.padding, v2)
    if colour is None or (border is None and step.padding is not None):
        return None
    return Padding(None if v2 and border == (0, 0, 0, 0) else border, bool(step.pad_if_needed), colour)


def _border(padding: Any, v2: bool) -> Border | None:
    sides = padding if type(padding) in (list, tuple) else [padding]
    if len(sides) not in ((4,) if v2 else (1, 2, 4)) or not all(type(s) is int and s >= 0 for s in sides):
        return None
    first, second, third, bottom = sides * (4 // len(sides))
    return (first, third, second, bottom) if v2 else (first, second, third, bottom)


def _colour(fill: Any) -> tuple[int, ...] | None:
    levels = fill if type(fill) in (list, tuple) else [fill]
    plain = len(levels) in (1, 3) and all(type(v) in (int, float) and 0 <= v <= 255 for v in levels)
    return tuple(map(int, levels)) if plain else None
