import os
import shutil
import signal
import socket
import struct

import pytest

import potluck
from potluck.client import control
from potluck.client.connection import ServerConnection
from potluck.client.launch import launch
from potluck.protocol import messages as m
from tests.support.pools import MB, start_server
from tests.support.processes import in_a_fork, is_gone, run_script, wait_until


def frame(payload, fds=0):
    return struct.pack("<QB", len(payload), fds) + payload


def connect(home):
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(30)
    with home.socket_address() as address:
        sock.connect(address)
    return sock


def join(home, keep_s=120):
    link = ServerConnection(home)
    link.send(m.Join("job", "data", 1, "train.py", 512 * MB, f"{512 * MB} bytes", keep_s=keep_s))
    assert isinstance(link.receive(30)[0], m.Welcome)
    return link


def test_it_stays_while_it_has_a_job_and_then_leaves_however_often_it_is_asked_for_its_status(home):
    wait_until(lambda: launch(home, 512 * MB, f"{512 * MB} bytes", idle_s=1), "it is launched")
    link = join(home, keep_s=0.2)
    pid = control.status(home).server_pid
    assert link.receive(1.5) is None
    link.close()
    wait_until(lambda: control.status(home) is None and is_gone(pid), "the server has left")
    assert not home.path("sock").exists()
    assert "leaving: idle" in home.path("log").read_text()


def test_a_later_job_does_not_cut_short_what_an_earlier_one_asked_for(home):
    server = start_server(home)
    for keep_s in (3600, 0):
        join(home, keep_s).close()
        wait_until(lambda: not control.status(home).jobs, "the job has gone")
    assert control.status(home).server_pid == server.pid


def test_a_loader_sets_the_time_of_a_server_that_it_did_not_start(home, monkeypatch):
    server = start_server(home)
    monkeypatch.setenv("POTLUCK_KEEP", "0.1s")
    assert in_a_fork(lambda: len(list(potluck.DataLoader(range(4))))) == 4
    wait_until(lambda: is_gone(server.pid), "the server has left")


def test_it_leaves_when_its_home_is_deleted(home):
    server = start_server(home)
    shutil.rmtree(home.folder)
    assert wait_until(lambda: is_gone(server.pid), "the server has left")


def test_it_spares_the_socket_of_a_server_that_has_replaced_it(home):
    old, link = start_server(home), join(home)
    shutil.rmtree(home.folder)
    new = start_server(home)
    link.close()
    wait_until(lambda: is_gone(old.pid), "the old server has left")
    assert control.status(home).server_pid == new.pid


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_it_tidily(home, number):
    server = start_server(home)
    server.send_signal(number)
    wait_until(lambda: is_gone(server.pid), "the server has left")
    assert not home.path("sock").exists()
    assert "Traceback" not in home.path("log").read_text()


def test_it_holds_nothing_of_the_job_that_started_it(home, tmp_path):
    (tmp_path / "msgspec.py").write_text("raise SystemExit('code of the user')")
    source = """
        import os, sys
        from potluck.client.home import Home
        from potluck.client.launch import launch
        os.set_inheritable(os.pipe()[1], True)
        os.environ["PYTHONPATH"] = sys.argv[1]
        os.chdir(sys.argv[1])
        launch(Home.from_environment(), 10**6, "")
        print(os.getsid(0))
    """
    session, _ = run_script(source, tmp_path)
    pid = control.status(home).server_pid
    held = [os.path.realpath(entry.path) for entry in os.scandir(f"/proc/{pid}/fd")]
    assert not [path for path in held if "pipe:" in path]
    assert os.readlink(f"/proc/{pid}/cwd") == "/"
    assert os.getsid(pid) != int(session)


def test_it_loads_neither_torch_nor_numpy_nor_pillow(home):
    libraries = {mapping.path for mapping in start_server(home).memory_maps()}
    assert any("/msgspec/" in path for path in libraries)
    assert not [path for path in libraries if any(f"/{name}/" in path for name in ("torch", "numpy", "PIL"))]


def test_a_client_that_sends_nonsense_is_dropped_and_the_others_are_served(home):
    server, link = start_server(home), join(home)
    for nonsense in [
        frame(b""),
        frame(b"\xc1"),
        frame(m.encode(m.AskStatus()), fds=1),
        frame(m.encode(m.AskSegment(1))),
        frame(m.encode(m.Ack())),
        frame(m.encode(m.Join("job", "data", 2, "a second of that name", MB, ""))),
        b"GET / HTTP/1.1\r\n\r\n",
    ]:
        with connect(home) as sock:
            sock.sendall(nonsense)
            assert isinstance(m.decode_reply(sock.recv(1000)[9:]), m.Denied)
            assert sock.recv(100) == b""
    status = control.status(home)
    assert (status.server_pid, len(status.jobs)) == (server.pid, 1)
    link.close()


def test_a_client_that_stalls_or_never_reads_holds_nobody_up(home):
    server = start_server(home)
    request = frame(m.encode(m.AskStatus()))
    with connect(home) as stalled, connect(home) as deaf:
        stalled.sendall(request[:12])
        deaf.sendall(request * 5000)
        assert control.status(home).server_pid == server.pid
        stalled.sendall(request[12:])
        assert isinstance(m.decode_reply(stalled.recv(1000)[9:]), m.Status)


def test_a_pool_that_cannot_be_made_costs_only_the_job_that_asked(home):
    server = start_server(home)
    before = server.num_fds()
    for _ in range(5):
        link = ServerConnection(home)
        link.send(m.Join("job", "data", 1, "", 1 << 60, "too much"))
        with pytest.raises(ConnectionError):
            link.receive(30)
    assert control.status(home).pool_bytes == 512 * MB
    wait_until(lambda: server.num_fds() <= before, "its descriptors are closed")
