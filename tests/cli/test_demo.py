import re
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from potluck.cli.demo import photos
from potluck.cli.demo.job_group import JobGroup
from tests.support.commands import SCRIPT, in_process, potluck
from tests.support.files import picture, write_image_folder
from tests.support.pools import servers_under
from tests.support.processes import is_gone, wait_until


@pytest.fixture
def scratch(monkeypatch):
    """The demo's temporary folder. Its path is short, as torch's loader puts sockets there."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


def left_behind(scratch):
    """Importing torchvision makes an empty cache folder of torch's own."""
    return [path for path in scratch.iterdir() if "torchinductor" not in path.name] + servers_under(scratch)


def check_report(result):
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"torch +[\d,]+ images/s\nPotluck +[\d,]+ images/s.*\nSpeed-up +[\d.]+x", result.stdout)
    assert "equal, bit for bit" in result.stdout


@pytest.mark.slow
def test_the_synthetic_demo(home, scratch):
    result = potluck("demo", "--seconds", "0.3")
    check_report(result)
    assert "synthetic" in result.stdout
    assert not left_behind(scratch)
    assert not list(home.folder.iterdir())


@pytest.mark.slow
def test_the_demo_on_an_untidy_folder_whatever_the_environment_says(tmp_path, scratch):
    folder = write_image_folder(tmp_path / "my [photos]", 2)
    picture(0).convert("P").save(folder / "LOOSE.PNG")
    (folder / "empty.jpg").touch()
    (folder / "loop").symlink_to(folder)
    result = potluck("demo", folder, "--seconds", "2", POTLUCK_DISABLE="1")
    check_report(result)
    assert f"3 images from {folder}" in result.stdout
    assert "synthetic" not in result.stdout
    assert " 0 reused" not in result.stdout
    assert not left_behind(scratch)


def test_a_job_that_is_being_started_ends_with_an_interrupted_group(monkeypatch):
    started, start = [], subprocess.Popen

    def start_and_interrupt(*args, **kwargs):
        started.append(start(*args, **kwargs))
        signal.raise_signal(signal.SIGINT)
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start_and_interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            JobGroup(1)
    finally:
        signal.signal(signal.SIGINT, before)
    with started[0] as job:
        assert job.returncode == -signal.SIGTERM


def test_a_demo_that_is_ended_leaves_nothing_behind(scratch):
    with subprocess.Popen([SCRIPT, "demo", "--seconds", "1"], stdout=subprocess.DEVNULL) as demo:
        try:
            wait_until(lambda: len(psutil.Process(demo.pid).children()) == 3, "the jobs have started", 120)
            jobs = psutil.Process(demo.pid).children()
        finally:
            demo.terminate()
    assert demo.returncode == 128 + signal.SIGTERM
    assert all(is_gone(job.pid) for job in jobs)
    assert not left_behind(scratch)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("missing", "does not exist"),
        ("broken/a.jpg", "is not a folder"),
        ("empty", "no JPEG or PNG files"),
        ("broken", "can't read any of the 1 image files"),
    ],
)
def test_a_folder_that_will_not_do_is_named(tmp_path, capsys, name, complaint):
    for folder in ("empty", "broken"):
        (tmp_path / folder).mkdir()
    (tmp_path / "broken" / "a.jpg").write_text("not an image")
    assert in_process("demo", tmp_path / name) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert complaint in line
    assert str(tmp_path / name) in line


def test_a_mistake_in_the_pool_size_is_reported_before_any_work(monkeypatch, capsys):
    monkeypatch.setenv("POTLUCK_MEMORY", "lots")
    assert in_process("demo") == 1
    assert "POTLUCK_MEMORY='lots' is not a size" in capsys.readouterr().err


def test_synthetic_files_are_distinct_images(tmp_path):
    files = photos.write_synthetic(tmp_path, 6, scenes=2)
    assert len({path.read_bytes() for path in files}) == 6
    assert all(photos.is_image(path, decode=True) for path in files)
