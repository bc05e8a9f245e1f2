"""File systems that a test mounts for itself. Run as a program, this is a FUSE server."""

import contextlib
import os
import subprocess
import sys

import pytest

from tests.support.processes import wait_until


@contextlib.contextmanager
def mounted(target, *arguments):
    target.mkdir(exist_ok=True)
    if subprocess.run(["mount", *arguments, target], capture_output=True).returncode:
        pytest.skip("this account can't mount that file system")
    try:
        yield target
    finally:
        subprocess.run(["umount", "--lazy", target], check=True)


@contextlib.contextmanager
def mounted_by_fuse(target, source):
    """Shows the folder read-only, with one time and one inode number for all files."""
    target.mkdir(exist_ok=True)
    with subprocess.Popen([sys.executable, "-m", __name__, source, target]) as server:
        try:
            wait_until(lambda: server.poll() is not None or os.path.ismount(target), "FUSE has mounted")
            if server.poll() is not None:
                pytest.skip("FUSE can't be mounted here")
            yield target
        finally:
            server.terminate()  # It unmounts as it ends.


def _serve(source, target):
    import mfusepy

    class Archive(mfusepy.Operations):
        use_ns = True

        def getattr(self, path, fh=None):
            status = os.lstat(source + path)
            kept = {name: getattr(status, name) for name in ("st_mode", "st_size", "st_blocks")}
            return kept | {"st_ino": 7, "st_nlink": 1, "st_mtime": 0, "st_ctime": 0}

        def readdir(self, path, fh):
            return [(name, self.getattr(f"{path}/{name}"), 0) for name in os.listdir(source + path)]

        def read(self, path, size, offset, fh):
            with open(source + path, "rb") as file:
                return os.pread(file.fileno(), size, offset)

    mfusepy.FUSE(Archive(), target, foreground=True, ro=True, use_ino=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
