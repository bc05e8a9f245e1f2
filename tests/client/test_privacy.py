"""Only the account's own processes are served, and what passes a limit is told so and harms no other."""

import contextlib
import os
import socket
import stat
import struct

import pytest

from potluck.client import control, store
from potluck.client.connection import DeniedError, ServerConnection
from potluck.client.job import Job
from potluck.client.store import PoolStore
from potluck.machine.forks import Descriptor
from potluck.machine.linux import anonymous_file
from potluck.machine.sizes import Size
from potluck.machine.timeouts import timeouts
from potluck.pool.client import PoolClient
from potluck.protocol import messages as m
from potluck.protocol.chains import DECODE, LONGEST_CHAIN, MOST_CHAINS, Step
from potluck.protocol.wire import ProtocolError
from potluck.server.state import Peer, ServerState
from tests.support.neighbours import small_server
from tests.support.pools import MB, fetch, start_server
from tests.support.processes import in_a_fork, wait_until

STRANGER = 65534
STEP = Step(DECODE, "decode", "fixed", None, None)


@pytest.fixture
def stranger(tmp_path):
    try:
        (tmp_path / "given").touch()
        os.chown(tmp_path / "given", STRANGER, -1)
    except OSError:
        pytest.skip("it takes root to act as another account")


@pytest.fixture
def server(home, monkeypatch):
    return small_server(home, monkeypatch, 8 * MB)


def test_its_files_are_private_under_any_umask_and_it_has_no_port(tmp_path, home):
    home.folder.rmdir()
    umask = os.umask(0)
    try:
        server = start_server(home)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(home.folder.stat().st_mode) == 0o700
    assert [stat.S_IMODE(path.stat().st_mode) for path in home.folder.iterdir()] == [0o600] * 3
    assert {connection.family for connection in server.net_connections("all")} == {socket.AF_UNIX}


def test_the_server_hangs_up_on_another_account_even_if_the_socket_is_opened_to_all(home, server, stranger):
    def ask():
        os.chdir(home.folder)
        os.setuid(STRANGER)
        with (
            socket.socket(socket.AF_UNIX) as sock,
            contextlib.suppress(ConnectionResetError, BrokenPipeError),
        ):
            sock.connect(home.path("sock").name)
            sock.sendall(struct.pack("<QB", len(request := m.encode(m.Attach("", ""))), 0) + request)
            return sock.recv(100)
        return b""

    home.folder.chmod(0o755)
    home.path("sock").chmod(0o666)
    assert in_a_fork(ask) == b""
    assert control.status(home).server_pid == server.pid


def test_a_job_says_nothing_to_another_accounts_server(home, stranger, caplog):
    with socket.socket(socket.AF_UNIX) as listener, home.socket_address() as address:
        listener.bind(address)
        in_a_fork(lambda: os.setuid(STRANGER) or listener.listen())
        assert Job(home, "data", None).begin_epoch() is None
        with listener.accept()[0] as connection:
            assert connection.recv(100) == b""
    home.path("sock").unlink()
    assert "belongs to another user" in caplog.text


def test_a_folder_of_another_account_is_refused(home, stranger, caplog):
    os.chown(home.folder, STRANGER, -1)
    assert Job(home, "data", None).begin_epoch() is None
    assert "belongs to another user; set POTLUCK_HOME" in caplog.text
    assert not list(home.folder.iterdir())


@pytest.mark.parametrize("mode", [0o720, 0o702, 0o1777])
def test_a_folder_that_others_can_write_to_is_refused(home, caplog, mode):
    home.folder.chmod(mode)
    assert Job(home, "data", None).begin_epoch() is None
    assert "others can write" in caplog.text
    assert not list(home.folder.iterdir())


@pytest.mark.parametrize("kind", ["lock", "log"])
def test_a_link_in_the_folder_is_not_followed(home, tmp_path, caplog, kind):
    home.path(kind).symlink_to(tmp_path / "elsewhere")
    assert Job(home, "data", None).begin_epoch() is None
    assert str(home.path(kind)) in caplog.text
    assert not (tmp_path / "elsewhere").exists()


@pytest.mark.parametrize(
    ("excess", "words"),
    [
        (m.PoolFailure("x" * m.MAX_FRAME), "the limit is 1,048,576 bytes"),
        (m.ChainProfiles([(STEP,) * (LONGEST_CHAIN + 1)], True), "length <= 64"),
        (m.ChainProfiles([(STEP,)] * (MOST_CHAINS + 1), True), "length <= 16"),
    ],
    ids=["message", "chain", "chains"],
)
def test_what_is_too_long_is_refused_with_the_limit(home, server, excess, words):
    mine = Job(home, "data", Size(8 * MB))
    fetch(pool := PoolStore(mine.begin_epoch()), 1)
    link = ServerConnection(home)
    link.send(m.Attach("other", "data"))
    link.receive(30)
    with contextlib.suppress(ConnectionError):
        link.send(excess)
    with pytest.raises(DeniedError, match=words):
        link.receive(30)
    assert fetch(pool, 1)


def test_one_job_too_many_runs_alone_and_is_told_why(home, server, caplog):
    jobs = [Job(home, "data", Size(8 * MB)) for _ in range(m.MOST_JOBS + 1)]
    tickets = [one.begin_epoch() for one in jobs]
    assert [bool(ticket) for ticket in tickets] == [True] * m.MOST_JOBS + [False]
    [notice] = caplog.messages
    assert all(words in notice for words in ("256 jobs, which is its limit", "runs alone"))
    assert len(control.status(home).jobs) == m.MOST_JOBS
    del jobs[0]
    wait_until(lambda: len(control.status(home).jobs) < m.MOST_JOBS, "a job has left")
    assert Job(home, "data", Size(8 * MB)).begin_epoch()


def test_one_worker_too_many_is_refused():
    state = ServerState(MB, "")
    for _ in range(m.MOST_WORKERS):
        state.handle(Peer(), m.Attach("job", "data"), 0)
    with pytest.raises(ProtocolError, match="4,096 workers"):
        state.handle(Peer(), m.Attach("job", "data"), 0)


def test_a_worker_that_is_refused_says_so_and_does_not_insist(home, server, monkeypatch, caplog):
    monkeypatch.setattr(timeouts, "worker_reconnect_s", 0)
    pool = PoolStore(store.Ticket(home, "x" * 65, "data", True))
    assert not any(fetch(pool, 1) for _ in range(5))
    [notice] = caplog.messages
    assert "the server refused" in notice
    assert home.path("log").read_text().count("dropped") == 1


@pytest.mark.parametrize("size", [0, 100, MB + 1])
def test_a_file_that_is_no_pool_is_not_mapped(size):
    with pytest.raises(OSError, match="not a pool"):
        PoolClient(Descriptor(anonymous_file("test", size)))
