"""Telling the user something once. With no logging set up, Python prints it on standard error."""

import logging

_said: set[str] = set()


def say_once(topic: str, message: str) -> None:
    if topic not in _said:
        _said.add(topic)
        logging.getLogger("potluck").warning("potluck: %s", message)
