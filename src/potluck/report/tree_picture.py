"""Loaders' steps, merged by their common beginnings and drawn from left to right."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from potluck.machine.notices import printable
from potluck.machine.sizes import format_size
from potluck.protocol.profile import Cost, Profile
from potluck.report.formatting import duration
from potluck.report.markup import tag

_HEIGHT, _ROW, _GAP = 46, 60, 26
_NARROWEST, _LETTER, _MOST_LETTERS = 118, 7.8, 24
_LABEL = 130


@dataclass(eq=False)
class _Node:
    step: Cost
    depth: int
    row: int = 0
    children: list["_Node"] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # The loaders whose chain ends here.

    @property
    def name(self) -> str:
        name = printable(self.step.name)
        return name if len(name) <= _MOST_LETTERS else name[: _MOST_LETTERS - 1] + "…"


def tree_picture(profiles: Mapping[int, Profile]) -> Element | None:
    if not (nodes := _merged(profiles)):
        return None
    rows = 0
    for root in (node for node in nodes if not node.depth):
        rows = _place(root, rows)
    widths = [_NARROWEST] * (1 + max(node.depth for node in nodes))
    for node in nodes:
        widths[node.depth] = max(widths[node.depth], round(22 + _LETTER * len(node.name)))
    lefts = [2 + sum(widths[:depth]) + depth * _GAP for depth in range(len(widths))]
    shapes = [shape for node in nodes for shape in _draw(node, lefts, widths, len(profiles) > 1)]
    width, height = lefts[-1] + widths[-1] + (_LABEL if len(profiles) > 1 else 2), rows * _ROW - 10
    sizes = f"width:{width}px;min-width:{width * 2 // 3}px"
    picture = tag("svg", *shapes, viewBox=f"0 0 {width} {height}", style=sizes, class_="tree")
    return tag("div", picture, class_="scrolls")


def _merged(profiles: Mapping[int, Profile]) -> list[_Node]:
    nodes: dict[tuple[str, int, str], _Node] = {}
    for number, profile in profiles.items():
        parents = {step.parent for step in profile.steps}
        for step in profile.steps:
            key = profile.dataset, profile.length, step.node
            if key not in nodes:
                parent = nodes.get((profile.dataset, profile.length, step.parent))
                nodes[key] = _Node(step, parent.depth + 1 if parent else 0)
                if parent:
                    parent.children.append(nodes[key])
            elif step.cpu_s and not nodes[key].step.cpu_s:  # The first may only have taken it from the pool.
                nodes[key].step = step
            if step.node not in parents:
                nodes[key].ends.append(number)
    return list(nodes.values())


def _place(node: _Node, row: int) -> int:
    """Give a node and its descendants their rows from `row` on, and return the next free row."""
    node.row = row
    for child in node.children:
        row = _place(child, row)
    return max(row, node.row + 1)


def _draw(node: _Node, lefts: list[int], widths: list[int], labelled: bool) -> list[Element]:
    step, left, top, width = node.step, lefts[node.depth], 2 + node.row * _ROW, widths[node.depth]
    right, middle = left + width, top + _HEIGHT // 2
    cost = duration(step.seconds) if step.seconds else None
    figures = " · ".join(filter(None, [cost, format_size(step.size) if step.size else None]))
    box = tag(
        "g",
        tag("title", step.name),
        tag("rect", x=left, y=top, width=width, height=_HEIGHT, rx=8),
        tag("text", node.name, x=left + 11, y=top + 19, class_="name"),
        tag("text", figures, x=left + 11, y=top + 36),
        tag("circle", cx=right, cy=middle, r=6, class_="pooled") if step.shared else None,
        class_=step.role,
    )
    bend = right + _GAP // 2
    lines = [
        tag("path", d=f"M{right} {middle}H{bend}V{middle + (child.row - node.row) * _ROW}H{right + _GAP}")
        for child in node.children
    ]
    if labelled and not node.children:
        names = ", ".join(map(str, node.ends[:4])) + ", …" * (len(node.ends) > 4)
        lines.append(tag("text", f"loader {names}", x=right + 12, y=middle + 4))
    return [*lines, box]
