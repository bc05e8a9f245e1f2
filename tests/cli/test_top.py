"""`potluck top`, in a pseudo-terminal of its own and through a pipe."""

import contextlib
import fcntl
import os
import re
import select
import signal
import subprocess
import termios

import pytest
from rich.cells import cell_len
from rich.console import Console

from potluck.cli.dashboard import TimedStatus, dashboard
from potluck.client import control
from potluck.protocol import messages as m
from potluck.protocol.chains import DECODE
from tests.support.commands import in_process, potluck
from tests.support.pools import start_server
from tests.support.processes import wait_until
from tests.support.profiles import join, made
from tests.support.programs import POTLUCK

ODD = "[red]:dog:\x1b]0;x\x07\r"
ESCAPED = r"[red]:dog:\x1b]0;x\x07\r"
HOME, LEAVE, SHOW_CURSOR = "\x1b[H", "\x1b[?1049l", "\x1b[?25h"
OWN_CODES = re.compile(r"\x1b\[(\?1049[hl]|\?25[hl]|H|[\d;]*m)")


class Terminal:
    def __init__(self):
        self.ours, self.theirs = os.openpty()
        self._received = b""
        self.resize(24, 80)

    def resize(self, lines, columns):
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, bytes([lines, 0, columns, 0, 0, 0, 0, 0]))

    def output(self):
        while select.select([self.ours], [], [], 0)[0]:
            self._received += os.read(self.ours, 1 << 16)
        return self._received.decode(errors="replace")

    def screen(self):
        """The last one that was drawn whole."""
        frames = self.output().split(HOME)
        return OWN_CODES.sub("", frames[-2]).split("\r\n") if len(frames) > 2 else []

    def showing(self, words):
        return wait_until(lambda: words in "\n".join(lines := self.screen()) and lines, f"it shows {words}")


@contextlib.contextmanager
def watching(**variables):
    terminal = Terminal()
    inherited = {
        name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES", "NO_COLOR")
    }
    with subprocess.Popen(
        ["setsid", "--ctty", *POTLUCK, "top", "--interval", "0.1"],
        env=inherited | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"} | variables,
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal.theirs),
    ) as process:
        try:
            yield terminal, process
        finally:
            process.kill()
            os.close(terminal.ours)
            os.close(terminal.theirs)


def ended(terminal, process):
    """Its exit status, once it has left the terminal as it found it."""
    wait_until(lambda: terminal.output() and process.poll() is not None, "it ends")
    last = terminal.output().rpartition(HOME)[2]
    assert LEAVE in last
    assert SHOW_CURSOR in last
    assert "Traceback" not in last
    assert termios.tcgetattr(terminal.ours)[3] & termios.ECHO
    return process.returncode


def test_it_follows_a_server_from_before_its_start_to_after_its_end(home):
    with watching() as (terminal, process):
        terminal.showing("No server is running")
        start_server(home)
        one = join(home, "a", made(blocked_ms=18.9, command=f"train.py {ODD} {'界' * 90}", steps={ODD: 0.0}))
        lines = terminal.showing("reused/s")
        assert (len(lines), {cell_len(line) for line in lines}) == (24, {80})
        assert lines[3].startswith(f"1   train.py {ESCAPED} 界")
        assert lines[4].split()[:3] == ["2", "██░░░░░░░░", "25%"]
        assert any(line.startswith(f"{ESCAPED} ") for line in lines)
        assert re.search(r"Pool .* of 512 MB; 250 decoded, 750 reused", "".join(lines))
        links = [join(home, str(number), made(steps={f"Step{number}": 1})) for number in range(12)]
        terminal.resize(16, 100)
        lines = wait_until(lambda: len(now := terminal.showing("13 jobs")) == 16 and now, "it is resized")
        assert re.search(r"and \d+ more jobs.*decode.*more steps.*Pool.*q quits", "".join(lines))
        control.stop(home)
        terminal.showing("No server is running")
        os.write(terminal.ours, b"q")
        assert ended(terminal, process) == 0
        assert not set("\x1b\x07") & set(OWN_CODES.sub("", terminal.output()))
    del one, links


@pytest.mark.parametrize(("ending", "status"), [(b"\x03", 0), (signal.SIGTERM, 143)])
def test_without_colour_and_however_it_ends(home, ending, status):
    start_server(home)
    with contextlib.closing(join(home, "a", made())[0]), watching(NO_COLOR="1") as (terminal, process):
        terminal.showing("samples/s")
        os.write(terminal.ours, b"\x1a")  # With no shell to return to, Ctrl-Z stops nothing.
        wait_until(lambda: "samples/s" in terminal.output().partition(LEAVE)[2], "it takes the screen again")
        os.write(terminal.ours, ending) if type(ending) is bytes else process.send_signal(ending)
        assert ended(terminal, process) == status
        assert not re.search(r"\x1b\[(\d+;)*[349]\d[;m]", terminal.output())


def test_piped_it_prints_one_plain_screen(home, capsys):
    assert in_process("top") == 0
    assert "No server is running" in capsys.readouterr().out
    start_server(home)
    links = [join(home, name, made(steps={name: 0.5}, command="é.py")) for name in "ab"]
    links[0][1].send(m.Report(hits={DECODE: 5}))
    result = potluck("top", "--interval", "0.1", PYTHONIOENCODING="ascii", COLUMNS="80")
    assert (result.returncode, result.stderr) == (0, "")
    assert all(line.isprintable() and len(line) <= 80 for line in result.stdout.splitlines())
    for words in (r"\xe9.py", "##........  25%", "|- a", "`- b", "500 us"):
        assert words in result.stdout


def test_the_figures():
    def reading(at, reused):
        jobs = [m.JobStatus(n, 40 + n, "train.py", epoch=2, decoded=10, reused=30) for n in (1, 2, 3, 4)]
        tree = [
            m.Branch(0, "decode", [1, 2, 3], 1500, 9, True, reused),
            m.Branch(1, "Blur", [2], 20, 9, False, 0),
        ]
        profiles = [
            m.Profiled(1, made(blocked_ms=18.9, step_ms=4), 0.5, False),
            m.Profiled(2, made(step_ms=2, is_tuned=True, epoch_batches=0), 0.5, False),
            m.Profiled(3, made(finished=True), 40, False),
        ]
        status = m.Status(7, jobs, 1200, 3800, 8 * 10**9, 2 * 10**9, 300, tree)
        return TimedStatus(at, status, {one.number: one for one in profiles})

    console = Console(width=80, color_system=None)
    with console.capture() as shown:
        console.print(dashboard(reading(12, 1000), reading(10, 100)))
    assert [line.rstrip() for line in shown.get().splitlines()] == [
        "Potluck  server 7, 4 jobs, 5 min of CPU time saved",
        "",
        "job epoch                samples/s  waiting  workers  reused  limit",
        "1   train.py  pid 41, ImageFolder, exact",
        "    2   ██░░░░░░░░  25%        100      60%        2     75%  storage",
        "2   train.py  pid 42, ImageFolder, exact",
        "    2   50 batches             500       0%   2 auto     75%  training step",
        "3   train.py  pid 43, ImageFolder, exact",
        "    2   ██████████ 100%          0        -        2     75%  idle 40 s",
        "4   train.py  pid 44, exact",
        "    2   starting",
        "",
        "step    jobs     cost  samples/s  reused/s",
        "decode  1,2,3  1.5 ms        600       450  shared",
        "Blur    2       20 µs        500",
        "",
        "Pool ████░░░░░░░░░░░░ 2 GB of 8 GB; 1,200 decoded, 3,800 reused",
    ]
