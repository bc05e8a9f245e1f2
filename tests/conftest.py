import gc
import multiprocessing
import os
import signal
import sys

import pytest

from potluck.client import control
from potluck.client.home import Home
from potluck.machine import notices
from tests.support.files import write_image_folder
from tests.support.heap import make_forks_cheap

pytest.register_assert_rewrite("tests.support.parity")
pytest_plugins = ["tests.support.pool_fixtures"]

# Most tests hand closures and patches to their workers. Those of the other start methods name them.
if sys.version_info >= (3, 14):
    multiprocessing.set_start_method("fork")


@pytest.fixture(autouse=True, scope="session")
def ctrl_c():
    """A shell starts its background commands with SIGINT ignored, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def quiet_heap():
    """A full collection here would copy every page, which then counts as a forked worker's own memory."""
    gc.collect()
    gc.freeze()
    make_forks_cheap()


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine torch's threads wait for each other far longer than small tensors take."""
    if torch := sys.modules.get("torch"):  # The tests of the C code alone don't load it.
        torch.set_num_threads(1)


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
