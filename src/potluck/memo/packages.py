"""Telling installed code, which is keyed by its version, from the user's, which is keyed by its bytecode.

`importlib.metadata` needs most of a second for this, and every worker of every epoch would pay it.
"""

import functools
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Any

import xxhash

INSTALLED = "installed"  # Begins the version of a package that is not Python's or Potluck.
_STANDARD = os.path.dirname(os.__file__)
_REQUIREMENT = re.compile(rb"^Requires-Dist: *([\w.-]+)(.*)$", re.MULTILINE)
_TOOLING = re.compile(rb"extra *== *.(dev|test|doc|lint|typ|bench|build|check|cover)")

_versions: dict[str, tuple[object, str | None]] = {}  # By name, with the module that had that name.


def version_of(module: object) -> str | None:
    """Return the version that keys the module of this name, or None if the module is the user's."""
    if not isinstance(module, str) or module in ("", "__main__", "__mp_main__"):
        return None
    loaded, known = sys.modules.get(module), _versions.get(module)
    if known is None or known[0] is not loaded:
        known = _versions[module] = loaded, _version(module)
    return known[1]


def version_of_namespace(namespace: dict[str, Any]) -> str | None:
    """Return `version_of` for a module's globals. A file run by its path may have any module's name."""
    name = namespace.get("__name__")
    if not isinstance(name, str) or getattr(sys.modules.get(name), "__dict__", None) is not namespace:
        return None
    return version_of(name)


def _version(module: str) -> str | None:
    top = module.partition(".")[0]
    if top == "potluck":
        return f"potluck {sys.modules[top].__version__}"
    name, file = _outermost_package(module)
    if top in sys.stdlib_module_names and (file is None or _is_standard(file)):
        return "python"
    return None if file is None else _installed(name, file)


def exported_as(thing: Any) -> tuple[str, str, str] | None:
    """Return the version, module and name, if that name in an installed module leads to this very object."""
    module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", None)
    name = name or getattr(thing, "__name__", None)
    if not isinstance(module, str) or not isinstance(name, str) or (version := version_of(module)) is None:
        return None
    found = is_at(thing, module, name) or is_at(thing, module, name.rpartition(".")[2])
    return (version, module, name) if found else None


def is_at(thing: object, module: str, qualified_name: str) -> bool:
    found: object = sys.modules.get(module)
    for part in qualified_name.split("."):
        found = getattr(found, part, None)
    return found is thing


def _outermost_package(module: str) -> tuple[str, str | None]:
    """Return the name and file of the module's outermost package that has a file, as namespaces don't."""
    name = ""
    for part in module.split("."):
        name = f"{name}.{part}" if name else part
        if (loaded := sys.modules.get(name)) is None:
            spec = importlib.util.find_spec(name) if name and "." not in name else None
            return name, spec.origin if spec and spec.has_location else None
        if file := getattr(loaded, "__dict__", {}).get("__file__"):
            return name, file
    return name, None


@functools.cache
def _is_standard(file: str) -> bool:
    inside = os.path.realpath(file).startswith(os.path.realpath(_STANDARD) + os.sep)
    return inside and "-packages" not in file


@functools.cache
def _installed(name: str, file: str) -> str | None:
    path = Path(file)
    depth = name.count(".") + (path.stem == "__init__")
    if depth >= len(path.parents):
        return None
    site = path.parents[depth]
    line = b"\n" + os.fsencode(path.relative_to(site).as_posix()) + b","
    folders = _distributions(str(site))
    for distribution in sorted(folders, key=lambda other: (other != _normalised(name), other)):
        if line in b"\n" + _content(folders[distribution] / "RECORD"):
            # The files may have been upgraded since the module was imported.
            loaded = getattr(sys.modules.get(name), "__dict__", {})
            return f"{INSTALLED} {_with_requirements(folders[distribution])} {loaded.get('__version__')}"
    return None


def _with_requirements(folder: Path) -> str:
    found, waiting = {folder}, [folder]
    while waiting:
        for name, condition in _REQUIREMENT.findall(_content(waiting.pop() / "METADATA")):
            required = None if _TOOLING.search(condition) else _find(_normalised(name.decode()))
            if required is not None and required not in found:
                found.add(required)
                waiting.append(required)
    return xxhash.xxh3_128_hexdigest(ascii(sorted(map(_release, found))).encode())


def _release(folder: Path) -> tuple[str, str]:
    """Identify a distribution. One installed from a folder or a repository also needs its files' hashes."""
    if not (folder / "direct_url.json").exists():
        return folder.name, ""
    lines = _content(folder / "RECORD").splitlines()
    code = [line for line in lines if not re.search(rb"^\.\./|\.dist-info/|\.pyc,", line)]
    return folder.name, xxhash.xxh3_128_hexdigest(b"\n".join(sorted(code)))


def _find(name: str) -> Path | None:
    sites = (_distributions(site) for site in sys.path if isinstance(site, str) and site)
    return next((folders[name] for folders in sites if name in folders), None)


@functools.cache
def _distributions(site: str) -> dict[str, Path]:
    try:
        names = sorted(name for name in os.listdir(site) if name.endswith(".dist-info"))
    except OSError:
        return {}
    return {_normalised(name.partition("-")[0]): Path(site, name) for name in names}


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
