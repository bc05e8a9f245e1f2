import pytest
import torch

from tests.support.files import write_image_folder
from tests.support.neighbours import FILES, small_server


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("neighbours"), FILES)


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine torch's threads wait for each other far longer than these small tensors take."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def server(home, monkeypatch):
    return small_server(home, monkeypatch)
