"""Telling the user something once, in text that is safe to show. It goes to the `potluck` logger."""

import logging

_said: set[str] = set()


def say_once(topic: str, message: str) -> None:
    if topic not in _said:
        _said.add(topic)
        logging.getLogger("potluck").warning("potluck: %s", printable(message))


def topics_said() -> set[str]:
    """Return the set itself, to which a process can add what its child has said."""
    return _said


def printable(text: str) -> str:
    """Escape control characters, so that a user's path or error can't steer a terminal or reorder a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
