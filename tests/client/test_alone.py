"""When sharing fails, a loader gives torch's batches and says so once."""

import errno
import fcntl
import functools
import logging
import os
import resource
import socket
import tempfile

import psutil
import pytest
from torchvision import datasets, transforms

import potluck
from potluck.client import job
from potluck.machine.timeouts import timeouts
from tests.support.parity import assert_same
from tests.support.pools import MB, pause, start_server
from tests.support.processes import is_gone, wait_until


@pytest.fixture
def notices(tmp_path):
    """Read from a file, so that those of forked workers count too."""
    handler = logging.FileHandler(tmp_path / "notices")
    logging.getLogger("potluck").addHandler(handler)
    yield lambda: (tmp_path / "notices").read_text().splitlines()
    logging.getLogger("potluck").removeHandler(handler)
    handler.close()


@pytest.fixture(params=[0, 2], ids="{} workers".format)
def build(request, image_folder):
    return functools.partial(make_loader, folder=image_folder, num_workers=request.param)


def make_loader(loader_class, folder, **options):
    steps = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])
    return loader_class(datasets.ImageFolder(folder, steps), 4, shuffle=True, **options)


@pytest.mark.parametrize(("fault", "reason"), [("a file", "Not a directory"), ("open to all", "chmod")])
def test_an_unusable_home(tmp_path, monkeypatch, build, notices, fault, reason):
    home = tmp_path / "home"
    home.touch() if fault == "a file" else home.mkdir()
    home.chmod(0o777)
    monkeypatch.setenv("POTLUCK_HOME", str(home))
    assert assert_same(build).stats().reused == 0
    [notice] = notices()
    assert all(words in notice for words in (reason, str(home), "runs alone"))


@pytest.mark.parametrize(
    ("owner", "call", "code"),
    [
        (os, "mkdir", errno.EROFS),
        (os, "open", errno.EROFS),
        (os, "open", errno.EDQUOT),
        (fcntl, "flock", errno.ENOLCK),
        (socket.socket, "bind", errno.ENOSPC),
    ],
)
def test_a_read_only_or_full_disk(tmp_path, monkeypatch, image_folder, notices, owner, call, code):
    def refuse(*arguments, **options):
        if call == "open" and not arguments[1] & os.O_CREAT:
            return original(*arguments, **options)
        raise OSError(code, os.strerror(code))

    original = getattr(owner, call)
    monkeypatch.setenv("POTLUCK_HOME", str(tmp_path / "home"))
    with monkeypatch.context() as patch:
        patch.setattr(owner, call, refuse)
        assert assert_same(lambda cls: make_loader(cls, image_folder)).stats().reused == 0
    [notice] = notices()
    assert all(words in notice for words in (os.strerror(code), "runs alone"))


def test_sharing_needs_no_temporary_folder(tmp_path, monkeypatch, image_folder, notices):
    monkeypatch.setattr(timeouts, "job_reply_s", 30)
    monkeypatch.setattr(timeouts, "worker_reply_s", 30)
    monkeypatch.setenv("TMPDIR", missing := str(tmp_path / "missing"))
    monkeypatch.setattr(tempfile, "tempdir", missing)
    loader = make_loader(potluck.DataLoader, image_folder, num_workers=1)
    assert len([*loader, *loader]) == 12
    assert (loader.stats().reused, notices()) == (24, [])


def test_a_paused_server(home, monkeypatch, build, notices):
    server = start_server(home)
    monkeypatch.setattr(timeouts, "job_reply_s", 0.1)
    pause(server.pid)
    try:
        assert assert_same(build, epochs=3).stats().reused == 0
    finally:
        server.resume()
    [notice] = notices()
    assert "paused" in notice


def test_a_server_killed_in_mid_epoch(home, monkeypatch, build, notices):
    server, count = start_server(home), job.Job.count
    monkeypatch.setattr(timeouts, "job_reply_s", 30)
    monkeypatch.setattr(timeouts, "worker_reply_s", 30)

    def kill_and_count(self, samples):
        if not is_gone(server.pid):
            server.kill()
            wait_until(lambda: is_gone(server.pid), "the server is dead")
        count(self, samples)

    monkeypatch.setattr(job.Job, "count", kill_and_count)
    assert assert_same(build, epochs=3).stats().reused >= 24
    [notice] = notices()
    assert "the server has gone" in notice


def test_workers_with_no_room_to_map_the_pool_still_share(home, monkeypatch, image_folder, notices):
    def limit_address_space(_):
        limit = psutil.Process().memory_info().vms + 400 * MB
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

    start_server(home, 10_000 * MB)
    monkeypatch.setattr(job, "available_memory", lambda: 20_000 * MB)
    monkeypatch.setenv("POTLUCK_MEMORY", "10GB")
    monkeypatch.setattr(timeouts, "job_reply_s", 30)
    monkeypatch.setattr(timeouts, "worker_reply_s", 30)
    options = {"num_workers": 2, "worker_init_fn": limit_address_space}
    assert assert_same(lambda cls: make_loader(cls, image_folder, **options)).stats().reused == 24
    assert notices() == []
