"""The steps' options for padding, in which v1 and v2 differ."""

from typing import Any, NamedTuple

Border = tuple[int, int, int, int]  # left, top, right, bottom
Fill = tuple[int, ...] | str  # One level, or one for each channel; or a mode of `numpy.pad`.

_COPYING_MODES = ("edge", "reflect", "symmetric")


class Padding(NamedTuple):
    """The padding options of a `RandomCrop`."""

    border: Border | None  # A border of nothing is not None: adding it still drops the image's `info`.
    if_needed: bool
    fill: Fill

    def border_for(self, has: tuple[int, int], height: int, width: int) -> Border | None:
        """Return the border for an image of size `has`. What the crop still lacks goes on both sides."""
        if not self.if_needed:
            return self.border
        left, top, right, bottom = self.border or (0, 0, 0, 0)
        down = max(0, height - (top + has[0] + bottom))
        across = max(0, width - (left + has[1] + right))
        return (left + across, top + down, right + across, bottom + down) if down or across else self.border


_NO_PADDING = Padding(None, False, (0,))


def read_padding(step: Any, v2: bool) -> Padding | None:
    """Read a `RandomCrop`'s padding options. Return None if they are not plain."""
    if step.padding is None and not step.pad_if_needed:
        return _NO_PADDING
    fill, border = read_fill(step, v2), None if step.padding is None else read_border(step.padding, v2)
    if fill is None or (border is None and step.padding is not None):
        return None
    if isinstance(fill, str) and step.pad_if_needed and not v2:
        return None  # It pads up to three times, and a later border would copy from an earlier one.
    return Padding(None if v2 and border == (0, 0, 0, 0) else border, bool(step.pad_if_needed), fill)


def read_fill(step: Any, v2: bool) -> Fill | None:
    mode = step.padding_mode
    if type(mode) is not str or (v2 and list(step._fill) != ["others"]):
        return None
    colour = read_colour(step._fill["others"] if v2 else step.fill)
    return colour if colour is None or mode == "constant" else mode if mode in _COPYING_MODES else None


def read_border(padding: Any, parsed: bool) -> Border | None:
    """Return the border, or None if it isn't plain. v2's `RandomCrop` has `parsed` it into another order."""
    sides = padding if type(padding) in (list, tuple) else [padding]
    if len(sides) not in ((4,) if parsed else (1, 2, 4)) or not all(type(s) is int and s >= 0 for s in sides):
        return None
    first, second, third, bottom = sides * (4 // len(sides))
    return (first, third, second, bottom) if parsed else (first, second, third, bottom)


def read_colour(fill: Any) -> tuple[int, ...] | None:
    levels = fill if type(fill) in (list, tuple) else [fill]
    plain = len(levels) in (1, 3) and all(type(v) in (int, float) and 0 <= v <= 255 for v in levels)
    return tuple(map(int, levels)) if plain else None
