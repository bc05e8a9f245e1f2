import pytest

from potluck.machine.timeouts import timeouts
from tests.support.files import write_image_folder

pytest.register_assert_rewrite("tests.faults.jobs", "tests.faults.matrix")

from tests.faults import matrix  # noqa: E402


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return [write_image_folder(tmp_path_factory.mktemp("faults"), matrix.FILES, seed=seed) for seed in (1, 2)]


@pytest.fixture
def cell(home, tmp_path, folders, monkeypatch):
    monkeypatch.setattr(timeouts, "worker_reply_s", 30)  # Or a busy machine may never reach the moment.
    monkeypatch.setenv("POTLUCK_MEMORY", f"{matrix.POOL}B")
    with matrix.Cell(home, tmp_path, folders) as cell:
        yield cell
