"""`potluck top`: polling the server, and keeping the terminal usable meanwhile."""

import contextlib
import os
import select
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from potluck.cli.dashboard import TimedStatus, dashboard
from potluck.cli.status import NO_SERVER
from potluck.client import control
from potluck.client.home import Home
from potluck.machine.notices import printable

_KEPT_STATUSES = 6  # Workers report a batch at a time, so a rate needs a few seconds.
_LONGEST_GAP_S = 1.0
_QUIT_KEYS = set(b"qQ\x04")


class _Suspended(BaseException):
    """Raised on Ctrl-Z, so that the terminal is restored before the process stops."""


def run_top(home: Home, console: Console, interval_s: float, once: bool) -> None:
    if once or not sys.stdout.isatty() or console.is_dumb_terminal:
        _print_once(home, console, min(interval_s, _LONGEST_GAP_S))
        return None
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                signal.signal(signal.SIGTSTP, _suspend)
                return _watch(home, console, interval_s)
            except _Suspended:
                signal.raise_signal(signal.SIGTSTP)


def _suspend(*_: object) -> None:
    signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    raise _Suspended


def _read(home: Home) -> TimedStatus | None:
    if (status := control.status(home)) is None:
        return None
    return TimedStatus(time.monotonic(), status, {one.number: one for one in control.profiles(home)})


def _print_once(home: Home, console: Console, gap_s: float) -> None:
    now = before = _read(home)
    if before and before.status.tree:
        time.sleep(gap_s)
        now = _read(home)
    console.print(dashboard(now, before) if now and before else NO_SERVER, soft_wrap=False)


def _watch(home: Home, console: Console, interval_s: float) -> None:
    statuses: deque[TimedStatus] = deque(maxlen=_KEPT_STATUSES)
    with _single_keys() as keyboard, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            screen = _screen(home, statuses, console.height - 1)
            live.update(Group(screen, Text("q quits", style="dim")), refresh=True)
            if select.select(keyboard, [], [], interval_s)[0]:
                keys = os.read(keyboard[0], 64)
                if not keys or _QUIT_KEYS & set(keys):
                    return


def _screen(home: Home, statuses: deque[TimedStatus], height: int) -> RenderableType:
    try:
        now = _read(home)
    except TimeoutError as error:
        return Text(f"potluck: {printable(str(error))}")
    if now is None:
        statuses.clear()
        return Text(NO_SERVER)
    statuses.append(now)
    return dashboard(now, statuses[0], height)


@contextlib.contextmanager
def _single_keys() -> Iterator[list[int]]:
    """Make keys arrive without Enter or echo. Gives the keyboard's descriptor in a list, if there is one."""
    import termios
    import tty

    if not os.isatty(0):
        yield []
        return
    modes = termios.tcgetattr(0)
    try:
        tty.setcbreak(0, termios.TCSANOW)
        yield [0]
    finally:
        with contextlib.suppress(termios.error):  # The terminal has hung up.
            termios.tcsetattr(0, termios.TCSANOW, modes)
