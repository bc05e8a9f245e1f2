"""Where py-spy finds a worker's time. It shares no code with Potluck's own sampler or its naming."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

# Each kind of work: a pattern for its frames, and one for the steps and rows that do it in these cases.
# The innermost frame that matches decides. py-spy sees which kernel runs, but not for which step.
_WORK = {
    "storage": (r"potluck/ahead/", "storage"),
    "decoding": (r"potluck/decode/(?!record)|PIL/ImageFile.py|torchcodec/", "(?i)decode|imread"),
    "blur": (r"^gaussian_blur ", "Blur"),
    "resize": (r"^Fusion.render |^resize_image ", "(?i)resize"),
    "colour and warps": (r"^Run._apply ", "ColorJitter|RandAugment|other Pillow calls"),
    "collation": (r"potluck/loader/batches/|collate", "(?i)collat"),
    "files and the pool": (r"potluck/(cache|pool|client)/|folder_source", "the pool"),
    "normalising": (r"^_?normalize", "(?i)normalize"),
}


@contextlib.contextmanager
def watching() -> Iterator[Counter[str]]:
    """Sample the workers. Once the context ends, the counter has their stacks in batches, by work."""
    counts: Counter[str] = Counter()
    program = shutil.which("py-spy") or str(Path(sys.executable).with_name("py-spy"))
    with tempfile.NamedTemporaryFile("r") as output:
        options = f"record --pid {os.getpid()} --subprocesses --idle --nonblocking --full-filenames -f raw -o"
        with subprocess.Popen([program, *options.split(), output.name], stdout=subprocess.PIPE) as spy:
            spy.stdout.readline()  # It has begun.
            try:
                yield counts
            finally:
                spy.send_signal(signal.SIGINT)
                spy.communicate()
        for line in output:
            stack, _, count = line.rpartition(" ")
            if "_make_reply (" in stack:
                counts[_work_of(stack.split(";"))] += int(count)


def is_same(work: str, name: str) -> bool:
    """Return whether Potluck's name for a cost stands for the work that py-spy has found."""
    return bool(re.search(_WORK[work][1], name)) if work in _WORK else name.startswith(work)


def _work_of(frames: list[str]) -> str:
    """Return a kind of work, or else the innermost function."""
    for frame in reversed(frames):
        for name, (pattern, _) in _WORK.items():
            if re.search(pattern, frame):
                return name
    return frames[-1].partition(" ")[0]
