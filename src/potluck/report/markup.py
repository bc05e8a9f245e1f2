"""Building a page as a tree, so that no text is ever read as markup."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from potluck.machine.notices import printable

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: object) -> Element:
    """Return an element. The attribute `class_` becomes `class`, and `text_anchor` becomes `text-anchor`."""
    element = Element(name)
    for key, value in attributes.items():
        shown = f"{value:.1f}" if isinstance(value, float) else printable(str(value))
        element.set(key.rstrip("_").replace("_", "-"), shown)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element


def table(headings: dict[str, str], rows: Iterable[Iterable[Child]]) -> Element:
    """Return a table. `headings` maps each column's heading to its CSS class."""
    head = tag("tr", *(tag("th", heading, class_=kind) for heading, kind in headings.items()))
    body = (
        tag("tr", *(tag("td", cell, class_=kind) for cell, kind in zip(row, headings.values(), strict=True)))
        for row in rows
    )
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="scrolls")
