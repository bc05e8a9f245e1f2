import threading

import psutil
import pytest

from potluck.tuning.search import strategies


@pytest.fixture(autouse=True)
def _no_repeats(monkeypatch):
    """In trials this short, every call is close."""
    monkeypatch.setattr(strategies, "_MOST_REPEATS", 0)


@pytest.fixture(autouse=True)
def _nothing_left_behind():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before
    assert "potluck-guard" not in [thread.name for thread in threading.enumerate()]
