"""The server's status, for people and for programs."""

from typing import Any

import msgspec
from rich.console import Console
from rich.table import Column, Table

from potluck.machine.sizes import format_size
from potluck.protocol.messages import Status

NO_SERVER = "No server is running. The first loader that needs one starts it."


def printable(text: str) -> str:
    """Paths and commands are the user's text, and must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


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
    if not status.jobs:
        console.print("Jobs    none")
        return
    figures = [Column(name, justify="right") for name in ("pid", "epoch", "samples", "decoded", "reused")]
    table = Table(*figures, Column("command", overflow="fold"), box=None, pad_edge=False)
    for job in status.jobs:
        counts = (f"{count:,}" for count in (job.epoch, job.samples, job.decoded, job.reused))
        table.add_row(str(job.pid), *counts, printable(job.command))
    console.print()
    console.print(table, soft_wrap=False)
