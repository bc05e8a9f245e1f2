import pytest
from torch.utils.data import DataLoader


@pytest.fixture(autouse=True)
def no_server(home, monkeypatch):
    """The pool is beside the point here, and a server takes time to start. Tests that want one ask for it."""
    monkeypatch.setenv("POTLUCK_SHARE", "none")


@pytest.fixture(autouse=True)
def shut_down_torchs_workers(monkeypatch):
    """An exception leaves torch's iterator in a cycle, and collecting that takes five seconds a worker."""
    iterators, get_iterator = [], DataLoader._get_iterator

    def remember(loader):
        iterators.append(get_iterator(loader))
        return iterators[-1]

    monkeypatch.setattr(DataLoader, "_get_iterator", remember)
    yield
    for iterator in iterators:
        if hasattr(iterator, "_shutdown_workers"):
            iterator._shutdown_workers()
