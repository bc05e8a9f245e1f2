"""The commands, their options, and how their failures are shown."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from typer.core import TyperCommand

from potluck.cli.status import NO_SERVER, fit_to_encoding, show_status, status_fields
from potluck.client import control
from potluck.client.home import Home
from potluck.machine.environment import is_address
from potluck.machine.notices import printable
from potluck.tuning.search.space import MOST_PREFETCH
from potluck.tuning.trials.rounds import TRIAL_S

app = typer.Typer(
    help="A drop-in PyTorch DataLoader whose jobs share their preprocessing.",
    epilog="Example: potluck demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_OPTIONS_FIRST = {"allow_interspersed_args": False}  # What follows a script's name is the script's.
_TARGET_HELP = "A script, or module:function for a function that returns a loader."
_Target = Annotated[str, typer.Argument(help=_TARGET_HELP)]
_Arguments = Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")]
_Share = Literal["exact", "order", "all", "none"]


def _console(stderr: bool = False) -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)


def _unwind_on_signals() -> None:
    for name in (signal.SIGTERM, signal.SIGHUP):  # Unwind as Ctrl-C does, so that nothing is left behind.
        if signal.getsignal(name) == signal.SIG_DFL:
            signal.signal(name, lambda number, _: sys.exit(128 + number))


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
    from potluck.cli.demo.command import run_demo

    _unwind_on_signals()
    if not run_demo(folder and folder.expanduser(), seconds, _console()):
        raise typer.Exit(1)


class _RunCommand(TyperCommand):
    """The `run` command. It lets `--cluster` stand without an address, which typer can't."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        valued = {
            name for option in self.params if not getattr(option, "is_flag", True) for name in option.opts
        }
        at = 0
        while at < len(args) and args[at].startswith("-"):
            if args[at] == "--cluster" and not is_address("".join(args[at + 1 : at + 2])):
                args.insert(at + 1, "auto")
            at += 2 if args[at] in valued else 1
        return super().parse_args(ctx, args)


@app.command(
    cls=_RunCommand,
    epilog="Example: potluck run --report report.html torchrun --nproc-per-node 4 train.py",
    context_settings=_OPTIONS_FIRST,
)
def run(
    target: Annotated[str, typer.Argument(help="A script, a command such as torchrun, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own arguments.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    share: Annotated[_Share | None, typer.Option(help="For loaders that don't set it themselves.")] = None,
    tune: Annotated[bool, typer.Option("--tune", help='Turn positive worker counts into "auto".')] = False,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="At the end, write an HTML page on where the time went."),
    ] = None,
    cluster: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:PORT]", help='Let "auto" loaders borrow CPUs from a running Ray cluster.'
        ),
    ] = None,
) -> None:
    """Run a program unchanged, with Potluck's loader wherever it builds torch's.

    These options go before the program's name.
    """
    from potluck.cli.run import launch

    launch(target, arguments or [], module, share, tune, report, cluster)


@app.command(epilog="Example: potluck verify train.py --batch-size 32", context_settings=_OPTIONS_FIRST)
def verify(
    target: _Target,
    arguments: _Arguments = None,
    batches: Annotated[int, typer.Option(min=1, help="How many to compare of each loader.")] = 20,
) -> None:
    """Check that a script's loaders give the same batches through torch and through Potluck.

    The script runs until it first reads from a loader. These options go before its name.
    """
    from potluck.cli.verify.compare import run_verify

    _unwind_on_signals()
    raise typer.Exit(int(run_verify(target, arguments or [], batches)))


@app.command(
    epilog="Example: potluck tune --search grid --plot grid.png train.py --batch-size 256",
    context_settings=_OPTIONS_FIRST,
)
def tune(
    context: typer.Context,
    target: _Target,
    arguments: _Arguments = None,
    loader: Annotated[
        int | None,
        typer.Option(min=1, help="Which loader, in the order built. Default: the one for training."),
    ] = None,
    search: Annotated[Literal["fast", "grid"], typer.Option(help="A few trials, or every setting.")] = "fast",
    step: Annotated[
        float | None,
        typer.Option(help="Seconds a training step takes. Finds the fewest workers that feed it."),
    ] = None,
    device: Annotated[str | None, typer.Option(help="Include the transfer to it, as in cuda:0.")] = None,
    memory: Annotated[
        str | None, typer.Option(help="A cap on the workers and their batches: 8GiB, 25%.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="The time budget. Default: 25, or none for a grid.")
    ] = None,
    trial_seconds: Annotated[float, typer.Option(help="How long each trial is timed.")] = TRIAL_S,
    max_workers: Annotated[
        int | None, typer.Option(min=0, help="Default: the cores for a grid, otherwise 16 times that.")
    ] = None,
    max_prefetch: Annotated[int, typer.Option(min=1, help="The largest prefetch factor.")] = MOST_PREFETCH,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, not the table.")] = False,
    plot: Annotated[
        Path | None, typer.Option(help="Write a heat map to this .png, .svg or .pdf file.")
    ] = None,
) -> None:
    """Find the best num_workers and prefetch_factor for a script's loader, without training.

    The script runs until it first reads from a loader. These options go before its name.
    """
    from potluck.cli.tune import run_tune

    _unwind_on_signals()
    parameters: dict[str, Any] = {**context.params, "arguments": arguments or [], "plot": plot}
    raise typer.Exit(run_tune(**parameters))


@app.command(epilog="Example: potluck status --json")
def status(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> None:
    """Show the server, its pool and its jobs."""
    fit_to_encoding()
    found = control.status(Home.from_environment())
    if as_json:
        print(json.dumps(status_fields(found)))
    else:
        show_status(found, _console())


@app.command(epilog="Example: potluck top --interval 2")
def top(
    interval: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds between updates.")] = 1,
    once: Annotated[bool, typer.Option("--once", help="Print one screen and leave, as when piped.")] = False,
) -> None:
    """Watch the jobs: their progress, rate, waiting and limit, their steps, and the pool. q quits."""
    from potluck.cli.top import run_top

    _unwind_on_signals()
    fit_to_encoding()
    run_top(Home.from_environment(), _console(), interval, once)


@app.command(epilog="Example: potluck report slow.html --job 2")
def report(
    file: Annotated[Path, typer.Argument(help="The HTML file to write.")] = Path("potluck-report.html"),
    job: Annotated[int | None, typer.Option(min=1, help="Only this job, by its number in top.")] = None,
) -> None:
    """Say what limits the running jobs and what to do about it, and write a page with the details.

    Jobs that have ended are included while the server stays. For a whole run, use run --report.
    """
    from potluck.cli.report import run_report

    fit_to_encoding()
    run_report(file, job, Home.from_environment(), _console())


@app.command(epilog="Example: potluck stop")
def stop() -> None:
    """Stop the server and free its pool. Running jobs carry on, and start another at their next epoch."""
    last = control.stop(Home.from_environment())
    _console().print(f"Stopped the server (pid {last.server_pid})." if last else NO_SERVER)


def main() -> None:
    try:
        app(prog_name="potluck")
    except (OSError, ValueError) as error:
        _console(stderr=True).print(f"potluck: {printable(str(error))}")
        raise SystemExit(1) from None
