import json
import sys

import msgspec
import pytest

from potluck.client import control
from potluck.client.connection import ServerConnection
from potluck.machine.timeouts import timeouts
from potluck.protocol import messages as m
from potluck.protocol.chains import DECODE
from tests.support.chains import TRAINING, VALIDATION, chain_of
from tests.support.commands import in_process, potluck
from tests.support.pools import MB, pause, start_server
from tests.support.processes import is_gone, run_script, wait_until


@pytest.fixture
def busy_server(home):
    server, link = start_server(home), ServerConnection(home)
    link.send(m.Join("job", "data", 4321, "train.py [red] \x1b[2J", 512 * MB, f"{512 * MB} bytes"))
    link.send(m.Report(samples=5000, decoded=1200, reused=3800))
    link.send(m.EpochBegan())
    assert all(link.receive(30) for _ in range(2))
    yield server
    link.close()


@pytest.mark.parametrize("program", [[sys.executable, "-m", "potluck"], None], ids=["module", "script"])
def test_help_lists_the_commands(program):
    result = potluck("--help", program=program)
    assert result.returncode == 0
    assert all(word in result.stdout for word in ("potluck", "demo", "status", "stop"))


def test_commands_start_without_torch():
    output, _ = run_script("import sys, potluck.cli; print({'torch', 'numpy', 'PIL'} & set(sys.modules))")
    assert output == "set()\n"


def test_with_no_server_nothing_is_started_or_made(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("POTLUCK_HOME", str(tmp_path / "home"))
    for command in ("status", "stop"):
        assert in_process(command) == 0
        assert "No server is running" in capsys.readouterr().out
    assert in_process("status", "--json") == 0
    fields = json.loads(capsys.readouterr().out)
    assert fields.items() >= {"server_pid": None, "decoded": 0, "reused": 0}.items()
    assert fields["jobs"] == []
    assert not (tmp_path / "home").exists()


def test_status_as_json(busy_server):
    fields = json.loads(potluck("status", "--json").stdout)
    assert [fields[name] for name in ("server_pid", "decoded", "reused")] == [busy_server.pid, 1200, 3800]
    assert [(job["pid"], job["epoch"], job["samples"]) for job in fields["jobs"]] == [(4321, 1, 5000)]


def test_status_shows_a_jobs_command_as_plain_text(busy_server):
    shown = potluck("status").stdout
    assert all(words in shown for words in ("of 512 MB", "1,200 decoded", "4321", r"train.py [red] \x1b[2J"))


def test_status_draws_the_tree_with_its_jobs_and_the_time_saved(home, capsys):
    start_server(home)
    odd = msgspec.structs.replace(chain_of("Lambda")[1], name="[b]:dog:\x1b[2J\n")
    chains = [chain_of(VALIDATION), chain_of("Resize Flip"), chain_of(TRAINING), (*chain_of(""), odd)]
    links = [(ServerConnection(home), ServerConnection(home)) for _ in chains]
    for name, (loader, worker), chain in zip("abcd", links, chains, strict=True):
        loader.send(m.Join(name, "9:", 1, "train.py", 512 * MB, f"{512 * MB} bytes"))
        loader.send(m.EpochBegan(length=9, rng_id=name))
        assert all(loader.receive(30) for _ in range(2))
        for request in (m.Attach(name, "9:"), m.ChainProfiles([chain], False), m.Report(hits={DECODE: 500})):
            worker.send(request)
    wait_until(lambda: control.status(home).saved_s == 3, "the server has every report")
    assert in_process("status") == 0
    shown = capsys.readouterr().out
    assert "Saved   3.0 s of CPU time" in shown
    assert [line.rstrip() for line in shown.splitlines()[-10:]] == [
        "step                  jobs         cost  result  reused",
        "decode                1,2,3,4  1,500 µs  600 kB   2,000  shared",
        "├─ Resize             1,2        900 µs  260 kB          shared",
        "│  ├─ CenterCrop      1           10 µs  150 kB",
        "│  │  ToTensor        1           60 µs  600 kB",
        "│  └─ Flip            2           10 µs  150 kB",
        "├─ RandomResizedCrop  3          500 µs  150 kB",
        "│  Flip               3           10 µs  150 kB",
        "│  ToTensor           3           60 µs  600 kB",
        r"└─ [b]:dog:\x1b[2J\n  4        5,000 µs    1 kB",
    ]


def test_stop_ends_a_server_that_has_jobs(home, busy_server):
    assert f"pid {busy_server.pid}" in potluck("stop").stdout
    assert is_gone(busy_server.pid)
    assert not home.path("sock").exists()


def test_a_paused_server_is_reported(busy_server, monkeypatch, capsys):
    pause(busy_server.pid)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(timeouts, "command_reply_s", 0.1)
            assert in_process("status") == 1
    finally:
        busy_server.resume()
    assert "may be paused" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["statsu"], ["status", "--jsno"], ["demo", "--seconds", "0"]])
def test_a_mistyped_command_shows_the_usage(arguments, capsys):
    assert in_process(*arguments) == 2
    assert "Usage" in capsys.readouterr().err
