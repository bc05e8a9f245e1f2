"""The names of the files that decoders are given. Only exact types are accepted, so no user code runs."""

import io
from pathlib import PosixPath, PurePosixPath
from typing import Any


def path_of(file: object) -> str | None:
    if type(file) is str:
        return file
    return str(file) if type(file) is PosixPath or type(file) is PurePosixPath else None


def is_plain_file(file: Any) -> bool:
    """Return whether a file is open for reading only, and gives the bytes of its descriptor."""
    return type(file) is io.BufferedReader and type(file.raw) is io.FileIO


def name_of(file: Any) -> str | None:
    """Return the name of a path or of an open file, or None for anything else."""
    name = getattr(file.raw, "name", None) if is_plain_file(file) else file
    return name.decode(errors="surrogateescape") if type(name) is bytes else path_of(name)
