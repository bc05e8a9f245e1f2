"""`potluck status`: the server's status, for people and for programs."""

import codecs
import io
import sys
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Column, Table

from potluck.machine.notices import printable
from potluck.machine.sizes import format_size
from potluck.protocol.messages import Branch, Status

NO_SERVER = "No server is running. The first loader that needs one starts it."

_PLAIN = str.maketrans("█░├└│─µ×…", "#.|`|-ux~")


def fit_to_encoding() -> None:
    """Make standard output safe where it is not UTF-8: drawings become ASCII, and other text is escaped."""

    def replace(error: UnicodeError) -> tuple[str, int]:
        assert isinstance(error, UnicodeEncodeError)
        plain = error.object[error.start : error.end].translate(_PLAIN)
        return plain.encode("ascii", "backslashreplace").decode(), error.end

    codecs.register_error("potluck", replace)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="potluck")


def status_fields(status: Status | None) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(status or Status(0, [], 0, 0, 0, 0))
    del fields["type"]
    return fields | {"server_pid": status and status.server_pid}


def show_status(status: Status | None, console: Console) -> None:
    if status is None:
        console.print(NO_SERVER)
        return
    console.print(f"Server  pid {status.server_pid}")
    console.print(f"Pool    {format_size(status.pool_used_bytes)} of {format_size(status.pool_bytes)}")
    console.print(f"Files   {status.decoded:,} decoded, {status.reused:,} reused")
    console.print(f"Saved   {status.saved_s:,.1f} s of CPU time")
    if not status.jobs:
        console.print("Jobs    none")
        return
    names = ("job", "pid", "share", "epoch", "samples", "decoded", "reused")
    figures = [Column(name, justify="right") for name in names]
    table = Table(*figures, Column("command", overflow="fold"), box=None, pad_edge=False)
    for job in status.jobs:
        counts = (f"{count:,}" for count in (job.epoch, job.samples, job.decoded, job.reused))
        table.add_row(str(job.number), str(job.pid), job.share, *counts, printable(job.command))
    console.print()
    console.print(table, soft_wrap=False)
    if status.tree:
        console.print()
        console.print(_tree(status.tree), soft_wrap=False)


def _tree(branches: list[Branch]) -> Table:
    figures = [Column(name, justify="right") for name in ("cost", "result", "reused")]
    table = Table(Column("step", overflow="fold"), "jobs", *figures, "", box=None, pad_edge=False)
    for branch, lines in zip(branches, tree_lines([branch.depth for branch in branches]), strict=True):
        table.add_row(
            lines + printable(branch.name),
            ",".join(map(str, branch.jobs)),
            "-" if branch.cost_us is None else f"{branch.cost_us:,.0f} µs",
            format_size(branch.size) if branch.size else "-",
            f"{branch.reused:,}" if branch.reused else "",
            "shared" if branch.published else "",
        )
    return table


def tree_lines(depths: list[int]) -> list[str]:
    """Return the lines to draw before each node's name. Only branches are indented, not a run of steps."""

    def has_sibling(others: list[int], depth: int) -> bool:
        return next((other for other in others if other <= depth), -1) == depth

    lines: list[str] = []
    margins: list[str] = []  # For the children of the latest node at each depth.
    for position, depth in enumerate(depths):
        margin = margins[depth - 1] if depth else ""
        earlier = has_sibling(depths[:position][::-1], depth)
        later = has_sibling(depths[position + 1 :], depth)
        forks = depth and (earlier or later)
        lines.append(margin + (("├─ " if later else "└─ ") if forks else ""))
        margins[depth:] = [margin + (("│  " if later else "   ") if forks else "")]
    return lines
