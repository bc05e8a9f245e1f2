"""The commands, their options, and how their failures are shown."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from potluck.cli import views
from potluck.client import control
from potluck.client.home import Home

app = typer.Typer(
    help="A drop-in PyTorch DataLoader whose jobs share their preprocessing.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _console(stderr: bool = False) -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)


@app.command(epilog="Example: potluck demo ~/data/imagenet/val")
def demo(
    folder: Annotated[
        Path | None, typer.Argument(help="JPEG or PNG images, in any layout. Without it, synthetic ones.")
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0.1, max=3600, help="Roughly how long torch's turn should take.")
    ] = 20,
) -> None:
    """Run three jobs through torch's loader and then through Potluck, and compare batches and speed."""
    from potluck.cli.demo import run_demo

    for ending in (signal.SIGTERM, signal.SIGHUP):  # Unwind as Ctrl-C does, so that nothing is left behind.
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    if not run_demo(folder and folder.expanduser(), seconds, _console()):
        raise typer.Exit(1)


@app.command(epilog="Example: potluck status --json")
def status(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> None:
    """Show the server, its pool and its jobs."""
    found = control.status(Home.from_environment())
    if as_json:
        print(json.dumps(views.status_fields(found)))
    else:
        views.show_status(found, _console())


@app.command(epilog="Example: potluck stop")
def stop() -> None:
    """Stop the server and free its pool. Running jobs carry on, and start another at their next epoch."""
    last = control.stop(Home.from_environment())
    _console().print(f"Stopped the server (pid {last.server_pid})." if last else views.NO_SERVER)


def main() -> None:
    try:
        app(prog_name="potluck")
    except (OSError, ValueError) as error:
        _console(stderr=True).print(f"potluck: {views.printable(str(error))}")
        raise SystemExit(1) from None
