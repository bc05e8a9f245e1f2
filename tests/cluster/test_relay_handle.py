"""The loader's handle on its relay, with a mute process in the relay's position."""

import math
import subprocess

import pytest

from potluck.cluster import messages as m
from potluck.cluster import relay_handle
from potluck.cluster.connection import ClusterConnection
from potluck.machine.forks import Descriptor
from potluck.machine.linux import anonymous_file
from potluck.machine.timeouts import timeouts


@pytest.fixture
def started(monkeypatch):
    """The environment and the process of each relay. They read all and say nothing."""
    relays, popen = [], subprocess.Popen

    def start(command, env, pass_fds, **options):
        reader = "import os\nos.set_blocking(0, True)\nwhile os.read(0, 1 << 20): pass"
        relays.append((env, popen([command[0], "-S", "-c", reader], stdin=pass_fds[0])))
        return relays[-1][1]

    monkeypatch.setattr(relay_handle, "find_spec", lambda _: True)
    monkeypatch.setattr(subprocess, "Popen", start)
    return relays


def test_a_later_relay_that_never_connects_is_ended(started, monkeypatch, caplog):
    monkeypatch.setattr(timeouts, "relay_connect_s", 0)
    cluster, file = ClusterConnection("auto"), Descriptor(anonymous_file("test", 0))
    cluster.assign(file, file.fd)
    cluster.poll(0, math.inf)
    [(_, process)] = started
    assert process.returncode is not None
    assert "has not answered" in caplog.text


def test_a_long_task_does_not_wait_for_the_training_step(started, monkeypatch):
    monkeypatch.setattr(timeouts, "relay_send_s", 30)
    (handle := relay_handle.RelayHandle("auto")).is_connected = True
    handle.send(m.RemoteTask(bytes(4 << 20), b"", 0, [], False))
    assert not handle._wire.unsent


def test_ray_is_told_not_to_start_a_cluster_by_itself(started):
    relay_handle.RelayHandle("auto")
    assert started[0][0].get("RAY_ENABLE_AUTO_CONNECT") == "0"
