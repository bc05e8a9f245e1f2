import pytest

from potluck.client.store import PoolStore


@pytest.fixture
def only_decodes_pooled(monkeypatch):
    """The server hears of no steps. Nodes split and skip runs as measured costs say, so counts would vary."""
    monkeypatch.setattr(PoolStore, "survey", lambda self, chains, wait: None)
