"""What no key can cover: library code whose results depend on more than its input."""

import os
import random
import sys
from collections.abc import Set

import numpy as np
import torch

from potluck.cache.values import Unshareable

_NUMPY_GENERATORS = (np.random.RandomState, np.random.Generator, np.random.BitGenerator)
GENERATORS = (random.Random, torch.Generator, *_NUMPY_GENERATORS)

# Before Python 3.11, `pathlib` keeps its own reference to `os.stat`, so a watch misses these.
_UNSEEN_CHECKS = " exists is_file is_dir is_symlink" if sys.version_info < (3, 11) else ""
# These are also reached as methods of local variables, where only the name shows.
_NAMES = {
    name: reason
    for reason, names in {
        "reads the environment": "environ environb getenv getenvb expandvars expanduser getcwd cwd",
        "reads the clock": "now utcnow today",
        "depends on the process": "get_worker_info get_rank getpid _getframe currentframe __globals__",
        "asks about files": "getsize getmtime getctime getatime samefile "
        + " ".join(name for name in dir(os.stat_result) if name.startswith("st_"))
        + _UNSEEN_CHECKS,
        "makes or inspects a random generator": "default_rng RandomState SystemRandom urandom manual_seed "
        "initial_seed fork_rng get_rng_state get_state getstate",
    }.items()
    for name in names.split()
}
_MODULES = {
    *("time", "uuid", "secrets", "socket", "subprocess", "tempfile", "glob", "platform", "getpass", "locale"),
    *("importlib", "inspect", "ctypes", "threading", "_thread", "multiprocessing", "concurrent", "sqlite3"),
    *("posix", "nt", "gc"),
}
_BUILTINS = {"eval", "exec", "globals", "locals", "__import__", "input", "id", "hash"}
_HARMLESS = {("posix", "fspath"), ("nt", "fspath"), ("posix", "_path_normpath"), ("time", "sleep")}
_OPEN_ENDED = {"os", "sys", "builtins", "random", "numpy.random", "torch.distributed"}


def check_names(names: Set[str]) -> None:
    if not names.isdisjoint(_NAMES):
        name = min(names & _NAMES.keys())
        raise Unshareable(f"it {_NAMES[name]} ({name})")


def check_export(module: str, name: str) -> None:
    check_names({name.rpartition(".")[2]})
    unstable = module.partition(".")[0] in _MODULES or module.startswith("torch.distributed")
    if (unstable and (module, name) not in _HARMLESS) or (module == "builtins" and name in _BUILTINS):
        raise Unshareable(f"it uses {module}.{name}, whose result depends on more than its arguments")


def check_module(module: str) -> None:
    """Refuse a module with unstable parts, where the function may use any part of it."""
    if module in _OPEN_ENDED or module.partition(".")[0] in _MODULES:
        raise Unshareable(f"it imports or passes on the module {module}")


def check_class(kind: type) -> None:
    if issubclass(kind, GENERATORS):
        raise Unshareable("it owns or makes a random generator")
    if kind is type(os.environ):
        raise Unshareable("it reads the environment")


def is_global_generator(value: object) -> bool:
    """Whether it is Python's or NumPy's global generator. Code may reach those, as draws are detected."""
    return value is vars(random)["_inst"] or value is vars(np.random.mtrand)["_rand"]
