"""Running the `potluck` command."""

import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest

from potluck.cli import main

SCRIPT = Path(sysconfig.get_path("scripts"), "potluck")


def potluck(*arguments, program=None, **environment):
    return subprocess.run(
        [*(program or [SCRIPT]), *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=170,
    )


def in_process(*arguments):
    """The exit status. It costs no new interpreter, and leaves this one's handlers as they are."""
    with (
        mock.patch.object(sys, "argv", ["potluck", *map(str, arguments)]),
        mock.patch.object(sys, "excepthook", sys.excepthook),
        mock.patch.object(signal, "signal"),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return ended.value.code
