"""The private folder through which one user's jobs find their server."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from potluck.machine.environment import getenv
from potluck.protocol.messages import RELEASE_ID

_NOWHERE = Path("/proc/no-home-folder")  # It doesn't exist, and not even root can make it.


@dataclass(frozen=True)
class Home:
    """The folder that `POTLUCK_HOME` names."""

    folder: Path

    @staticmethod
    def from_environment() -> "Home":
        try:
            folder = os.path.expanduser(getenv("POTLUCK_HOME")) or platformdirs.user_state_dir("potluck")
        except RuntimeError:  # No HOME and no passwd entry, as in a container that runs with a random uid.
            return Home(_NOWHERE)
        return Home(Path(os.path.abspath(folder)))

    def path(self, kind: str) -> Path:
        """Return the server's `sock`, `lock` or `log`. It is named for the host: homes are often on NFS."""
        host = re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)
        return self.folder / f"{host}-{RELEASE_ID}.{kind}"

    def create(self) -> None:
        if self.folder == _NOWHERE:
            raise FileNotFoundError("this user has no home folder; set POTLUCK_HOME")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    @contextlib.contextmanager
    def socket_address(self) -> Iterator[str]:
        """Check that the folder is private, and yield a socket path that fits an address's 107 bytes."""
        fd = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC)
        try:
            status = os.fstat(fd)
            if status.st_uid != os.geteuid():
                raise PermissionError(f"{self.folder} belongs to another user; set POTLUCK_HOME")
            if status.st_mode & 0o022:
                raise PermissionError(f"others can write to {self.folder}; chmod it to 700")
            yield f"/proc/self/fd/{fd}/{self.path('sock').name}"
        finally:
            os.close(fd)
