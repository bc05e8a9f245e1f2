"""Potluck's own options, from arguments and the environment."""

import functools
import inspect
import math
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from potluck.machine.cpus import usable_cpus
from potluck.machine.environment import CLUSTER, checked_address, getenv
from potluck.machine.notices import say_once

SHARES = ("exact", "order", "all", "none")
ON_ERRORS = ("raise", "skip")

_MOST_FIXED = 8  # Workers for "auto" where nothing tunes it. Each rank of a job starts as many.
_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


class Auto(int):
    """`num_workers="auto"`, as the `int` that frameworks expect to find there.

    Potluck's loader recognises the type. Any other loader sees a reasonable fixed number.
    """

    __slots__ = ()


class Option:
    """One of Potluck's arguments, as an attribute of the loader.

    Frameworks rebuild a loader by passing the public names in its `__dict__` to its class. So the value is
    kept under a private name, unless that class's constructor names the argument.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._private = name, f"_potluck_{name}"

    def __get__(self, loader: object, owner: type | None = None) -> Any:
        attributes = getattr(loader, "__dict__", {})
        return attributes.get(self._name, attributes.get(self._private))

    def __set__(self, loader: object, value: Any) -> None:
        is_named = self._name in _parameters_of(type(loader).__init__)
        is_public = is_named or self._name in vars(loader)
        vars(loader)[self._name if is_public else self._private] = value


@functools.lru_cache(16)
def _parameters_of(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def checked_workers(workers: Any, dataset: object) -> Any:
    """Return `num_workers` with "auto" turned into an `Auto`. All but strings are left for torch to check."""
    if isinstance(workers, str) and workers != "auto":
        raise ValueError(f'num_workers must be an int or "auto", but got {workers!r}.')
    if not isinstance(workers, str | Auto):
        return workers
    if isinstance(dataset, IterableDataset):  # With more, one that doesn't shard itself repeats its data.
        return Auto(1)
    return Auto(min(math.ceil(usable_cpus()), _MOST_FIXED))


def is_tuned(loader: DataLoader[Any]) -> bool:
    """Return whether the autoscaler chooses the loader's workers."""
    return isinstance(loader.num_workers, Auto) and not isinstance(loader.dataset, IterableDataset)


def checked_share(share: object) -> str:
    name = "share"
    if share is None:
        name, share = "POTLUCK_SHARE", getenv("POTLUCK_SHARE").lower() or SHARES[0]
    if not isinstance(share, str) or share not in SHARES:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, SHARES))}, but got {share!r}.")
    return share


def checked_on_error(on_error: object) -> str:
    if not isinstance(on_error, str) or on_error not in ON_ERRORS:
        raise ValueError(f"on_error must be 'raise' or 'skip', but got {on_error!r}.")
    return on_error


def checked_device(device: Any) -> torch.device | None:
    """Check only a device's form. Looking for it would start the driver, perhaps before the script forks."""
    try:
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"device must be one such as 'cuda:0', but got {device!r}: {reason}") from None


def checked_cluster(cluster: object, loader: DataLoader[Any]) -> str | None:
    if cluster is None:
        return None
    if not is_tuned(loader):
        raise ValueError(f"cluster= {_why_no_cluster(loader)}.")
    return checked_address("cluster", cluster)


def cluster_of(loader: DataLoader[Any], own: str | None) -> str | None:
    """Return the address of the loader's cluster: its `own`, or else that of `potluck run --cluster`."""
    if (cluster := own or getenv(CLUSTER)) and not is_tuned(loader):
        option = "cluster=" if own else "--cluster"
        reason = _why_no_cluster(loader, "" if own else ", which --tune sets for a positive number")
        say_once(reason, f"a loader runs on this machine alone, because {option} {reason}.")
        return None
    return checked_address("cluster", cluster) if cluster else None


def _why_no_cluster(loader: DataLoader[Any], hint: str = "") -> str:
    if isinstance(loader.dataset, IterableDataset):
        return "can't divide an IterableDataset among machines"
    return f'needs num_workers="auto"{hint}, but it is {loader.num_workers}'


def disabled() -> bool:
    value = getenv("POTLUCK_DISABLE")
    if value.lower() not in _YES + _NO:
        raise ValueError(f"POTLUCK_DISABLE must be 1 or 0, but got {value!r}.")
    return value.lower() in _YES
