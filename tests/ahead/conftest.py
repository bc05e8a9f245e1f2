import contextlib

import pytest

from benchmarks import slow_mount
from potluck.machine.timeouts import timeouts


@pytest.fixture(autouse=True)
def settled(monkeypatch):
    """Files need not be old to be read ahead."""
    monkeypatch.setattr(timeouts, "file_settle_s", 0)


@pytest.fixture
def always(monkeypatch):
    """Files are read ahead however fast the disk is."""
    monkeypatch.setattr(timeouts, "slow_read_s", 0)


@pytest.fixture
def mount():
    """Gives a function that mounts a folder with a wait for each open."""
    with contextlib.ExitStack() as mounts:

        def mount(folder, *options, wait_ms=3):
            try:
                return mounts.enter_context(slow_mount.mounted(folder, wait_ms, *options))
            except OSError as error:
                pytest.skip(str(error))

        yield mount
