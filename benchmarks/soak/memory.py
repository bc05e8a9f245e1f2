"""What the soak's processes hold. Any of them may end while it is being looked at."""

import contextlib
import os
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    total: int  # Each process's part of the anonymous memory, and the pools and batch buffers.
    residents: int  # The anonymous memory of the trainers that stay throughout.
    files: int  # Their descriptors, and their mappings of shared memory.


def usage(processes: list[psutil.Process], residents: list[psutil.Process]) -> Generator[None, None, Usage]:
    """Yields after each process, so that the driver's other measurements go on."""
    total = sum(512 * file.st_blocks for file in shared_files(processes).values())
    held = files = 0
    for process in processes:
        sizes = sizes_of(process)
        total += sizes["Pss_Anon"]
        if process in residents:
            held += sizes["Anonymous"]
            with contextlib.suppress(OSError, psutil.Error):
                files += process.num_fds() + Path(f"/proc/{process.pid}/maps").read_text().count("memfd:")
        yield
    return Usage(total, held, files)


def sizes_of(process: psutil.Process) -> Counter[str]:
    try:
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
    except OSError:
        lines = []
    return Counter({name.rstrip(":"): 1024 * int(size) for name, size, _ in map(str.split, lines)})


def shared_files(processes: list[psutil.Process], kind: str = "") -> dict[int, os.stat_result]:
    """Potluck's files in memory that are open, by inode."""
    found = {}
    for process in processes:
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(f"/proc/{process.pid}/fd")):
                with contextlib.suppress(OSError):
                    if f"memfd:potluck-{kind}" in os.readlink(entry):
                        found[status.st_ino] = (status := os.stat(entry))
    return found
