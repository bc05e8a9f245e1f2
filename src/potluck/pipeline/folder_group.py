"""Working on a group of a sealed folder's files one stage at a time, which is faster by a tenth or more.

The code for one photo, with its kernels, doesn't fit the CPU's caches, and that for one stage does. So the
group's files are all looked up first, then each sample makes its draws, and then the kernels run.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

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
        self.writes: deque[tuple[int, Callable[[], None]]] = deque()  # Each with its sample's place.
        self.place: Any = [0]  # In the batch, of the sample that a timeout or a worker's death is blamed on.

    def prepare(self, store: Store, places: dict[str, int], purpose: str) -> None:
        """Look the files up. Samples open the long ones themselves, and all of them after any failure."""

        def each(by_path: dict[str, Any]) -> Iterator[tuple[str, Any]]:
            for path, value in by_path.items():
                self.place[0] = places[path]
                yield path, value

        opened: dict[str, int] = {}
        try:
            for path, _ in each(places):
                opened[path] = os.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
            files = {path: file for path, fd in each(opened) if (file := File(fd)).size <= _LONGEST_FILE}
            found = {path: FolderFile(it, derived_key(it.identity(), purpose)) for path, it in each(files)}
            self.files = found
            for one in found.values():
                one.note = FileNote.read(store, one.name)
            for one in found.values():
                one.pixels = store.find(one.note.key) if one.note and one.note.header else None
            for _, one in each(found):
                if not one.pixels:
                    one.file.read()
                one.file.fd = -1
        except (OSError, ValueError) as error:
            self.drop_files()
            raise_if_users(error)
        finally:
            for fd in opened.values():
                os.close(fd)

    def put_off(self, write: Callable[[], None]) -> None:
        self.writes.append((self.place[0], write))

    def write(self) -> None:
        """Give the samples their pixels. A call that raises stays, since a skip lets the batch go on."""
        place = self.place[0]
        try:
            while self.writes:
                self.place[0], write = self.writes[0]
                write()
                self.writes.popleft()
        finally:
            self.place[0] = place

    def drop_files(self) -> None:
        while self.files:
            if pixels := self.files.popitem()[1].pixels:
                pixels.release()
