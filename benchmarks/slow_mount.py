"""A read-only FUSE mount of a folder, on which each open waits. Run as a program, this is its server."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass
class SlowMount:
    folder: Path
    _scratch: Path

    def opened(self) -> list[str]:
        """Return the name of each file that has been opened, within the mount."""
        return (self._scratch / "log").read_text().splitlines()

    def hold(self, name: str) -> Path:
        """Make the next open of a file wait for as long as the returned file exists."""
        (note := self._scratch / "held").write_text(name)
        return note


@contextlib.contextmanager
def mounted(source: Path | str, wait_ms: float, *options: str) -> Iterator[SlowMount]:
    """Mount a folder, or raise OSError. With "serial" opens take turns; with "direct" nothing is cached."""
    with tempfile.TemporaryDirectory(prefix="potluck-slow-") as scratch:
        (folder := Path(scratch, "mount")).mkdir()
        Path(scratch, "log").touch()
        command = [sys.executable, __file__, str(source), scratch, str(wait_ms), *options]
        with subprocess.Popen(command) as server:
            try:
                while not os.path.ismount(folder):
                    if server.poll() is not None:
                        raise OSError("FUSE can't be mounted here")
                    time.sleep(0.02)
                yield SlowMount(folder, Path(scratch))
            finally:
                Path(scratch, "held").unlink(missing_ok=True)
                server.terminate()  # It unmounts as it ends.


def _end_with_parent(parent: int, held: Path) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    held.unlink(missing_ok=True)
    os.kill(os.getpid(), signal.SIGTERM)


def _serve(source: str, scratch: str, wait_ms: str, *options: str) -> None:
    import mfusepy

    log, held = os.open(f"{scratch}/log", os.O_WRONLY | os.O_APPEND), Path(scratch, "held")
    turn = threading.Lock() if "serial" in options else contextlib.nullcontext()
    threading.Thread(target=_end_with_parent, args=(os.getppid(), held), daemon=True).start()

    class Slow(mfusepy.Operations):
        use_ns = True

        def getattr(self, path, fh=None):
            status = os.lstat(source + path)
            kept = {name: getattr(status, name) for name in ("st_mode", "st_size", "st_nlink", "st_ino")}
            return kept | {"st_mtime": status.st_mtime_ns, "st_ctime": status.st_ctime_ns}

        def readdir(self, path, fh):
            return [(name, self.getattr(f"{path}/{name}"), 0) for name in os.listdir(source + path)]

        def open(self, path, flags):
            os.write(log, f"{path[1:]}\n".encode())
            with turn:
                time.sleep(float(wait_ms) / 1000)
            if held.exists() and held.read_text() == path[1:]:
                held.write_text("")
                while held.exists():
                    time.sleep(0.02)
            return os.open(source + path, os.O_RDONLY)

        def read(self, path, size, offset, fh):
            return os.pread(fh, size, offset)

        def release(self, path, fh):
            os.close(fh)

    settings = {"attr_timeout": 60, "entry_timeout": 60, "max_threads": 128, "max_idle_threads": 128}
    settings |= {"direct_io": True} if "direct" in options else {}
    try:
        mfusepy.FUSE(Slow(), f"{scratch}/mount", foreground=True, ro=True, use_ino=True, **settings)
    except RuntimeError:  # As it also does when it is told to end. The caller notices a mount that fails.
        sys.exit(1)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
