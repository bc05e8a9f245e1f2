import os
import signal

import pytest

from potluck.client import control
from potluck.client.home import Home
from potluck.machine import notices
from tests.support.files import write_image_folder

pytest.register_assert_rewrite("tests.support.parity")


@pytest.fixture(autouse=True, scope="session")
def ctrl_c():
    """A shell starts its background commands with SIGINT ignored, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Every test has a home of its own, and so its own server, which is stopped afterwards."""
    for name in [name for name in os.environ if name.startswith("POTLUCK_")]:
        monkeypatch.delenv(name)
    home = Home(tmp_path_factory.mktemp("home"))
    monkeypatch.setenv("POTLUCK_HOME", str(home.folder))
    monkeypatch.setenv("POTLUCK_MEMORY", "512MB")
    monkeypatch.setattr(notices, "_said", set())
    yield home
    if home.path("sock").exists():
        control.stop(home)


@pytest.fixture(scope="session")
def image_folder(tmp_path_factory):
    """24 small JPEGs, for tests that only read them."""
    return write_image_folder(tmp_path_factory.mktemp("images"), 24)
