import contextlib
import socket
from unittest import mock

from potluck.client.connection import ServerConnection
from potluck.protocol import messages as m
from potluck.server.main import EventLoop
from potluck.server.registry import Registry
from potluck.server.state import ServerState
from tests.support.pools import MB


def test_a_fault_in_answering_one_client_costs_only_that_client(home, capsys):
    home.create()
    with home.socket_address() as address, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        state = ServerState(MB, "")
        with (
            contextlib.closing(ServerConnection(home)) as faulty,
            contextlib.closing(ServerConnection(home)) as other,
        ):
            faulty.send(m.Join("job", "9:", 1, "train.py", MB, ""))
            faulty.send(m.AskSamples(1))
            other.send(m.Stop())
            with mock.patch.object(Registry, "choose", side_effect=KeyError("a fault")):
                try:
                    assert EventLoop(listener, mock.Mock(), state, idle_s=30).run() == "asked to stop"
                finally:
                    home.path("sock").unlink()
            assert other.receive(30)[0].jobs == []
    assert "a fault" in capsys.readouterr().err
