import pytest

from tests.support.files import write_image_folder
from tests.support.neighbours import FILES, small_server


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("neighbours"), FILES)


@pytest.fixture
def server(home, monkeypatch):
    return small_server(home, monkeypatch)
