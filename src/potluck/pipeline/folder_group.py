"""Working on a group of a sealed folder's files one stage at a time, which is faster by a tenth or more.

The code for one photo, with its kernels, doesn't fit the CPU's caches, and that for one stage does. So the
group's files are all looked up first, then each sample makes its draws, and then the kernels run.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from potluck.cache.files import File
from potluck.cache.front import derived_key
from potluck.context.interruptions import raise_if_users
from potluck.context.store import Held, Store
from potluck.decode.record import FileNote

SIZE = 16  # Each may hold a pin, and every pin on the machine makes all the others slower.
_LONGEST_FILE = 1 << 20


@dataclass(slots=True)
class FolderFile:
    """A file, and what the pool has of it."""

    file: File
    name: bytes  # The key of its note.
    note: FileNote | None = None
    pixels: Held | None = None  # Its decode, until someone takes over the pin.


class FolderGroup:
    """The files of the next few samples, and the kernel calls that those samples have put off."""

    def __init__(self) -> None:
        self.files: dict[str, FolderFile] = {}  # Each is closed, with its content read or its pixels pinned.
        self.writes: list[Callable[[], None]] = []

    def prepare(self, store: Store, paths: Iterable[str], purpose: str) -> None:
        """Look the files up. Samples open the long ones themselves, and all of them after any failure."""
        opened: dict[str, int] = {}
        try:
            for path in dict.fromkeys(paths):
                opened[path] = os.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
            files = {path: file for path, fd in opened.items() if (file := File(fd)).size <= _LONGEST_FILE}
            found = {path: FolderFile(it, derived_key(it.identity(), purpose)) for path, it in files.items()}
            self.files = found
            for one in found.values():
                one.note = FileNote.read(store, one.name)
            for one in found.values():
                one.pixels = store.find(one.note.key) if one.note and one.note.header else None
            for one in found.values():
                if not one.pixels:
                    one.file.read()
                one.file.fd = -1
        except (OSError, ValueError) as error:
            self.drop_files()
            raise_if_users(error)
        finally:
            for fd in opened.values():
                os.close(fd)

    def write(self) -> None:
        """Give the samples their pixels."""
        writes, self.writes = self.writes, []
        for write in writes:
            write()

    def drop_files(self) -> None:
        while self.files:
            if pixels := self.files.popitem()[1].pixels:
                pixels.release()
