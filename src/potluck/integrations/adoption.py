"""Turning torch's loaders into Potluck's.

An instance of torch's own class changes its class. A subclass stays the class that it is, and changes its
base. It may well have a `device` or an `on_error` that means something else, so Potluck's code works on a
*proxy* of it: an object with the same `__dict__`, in which those names are Potluck's options.
"""

import functools
import gc
import inspect
import types
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import DataLoader as TorchLoader

from potluck.integrations import totals
from potluck.loader import DataLoader
from potluck.loader.config import options
from potluck.machine.notices import say_once

# Potluck's own arguments, with their defaults.
OPTIONS = {
    name: parameter.default
    for name, parameter in inspect.signature(DataLoader.__init__).parameters.items()
    if name not in inspect.signature(TorchLoader.__init__).parameters
}
_PROXIED = OPTIONS.keys() - {"share"}


class _Proxy:
    _proxied_loader: TorchLoader[Any]

    def __del__(self) -> None:
        """Do nothing: a subclass's own `__del__` would stop the loader's workers."""


class Adopted(DataLoader[Any]):
    """The base of a class that was written as a subclass of torch's loader."""

    @functools.wraps(DataLoader.__init__)  # type: ignore[misc]  # Lightning reads the signature.
    def __init__(self, *arguments: Any, **named: Any) -> None:
        DataLoader.__init__(proxy_of(self), *arguments, **named)

    def __iter__(self) -> Any:
        restarts = self.persistent_workers and self._iterator is not None
        return DataLoader.__iter__(proxy_of(self) if restarts else self)

    def _get_iterator(self) -> Any:
        return DataLoader._get_iterator(proxy_of(self))

    def state_dict(self, *arguments: Any, **named: Any) -> Any:
        return self._inherited("state_dict")(*arguments, **named)

    def load_state_dict(self, *arguments: Any, **named: Any) -> Any:
        return self._inherited("load_state_dict")(*arguments, **named)

    def _inherited(self, name: str) -> Any:
        """Return the method of a base class that comes after torch's loader, or else Potluck's."""
        return getattr(super(DataLoader, self), name, None) or getattr(super(), name)


for _name in _PROXIED:
    setattr(Adopted, _name, OPTIONS[_name])


def is_adopted(loader: TorchLoader[Any]) -> bool:
    """Whether the script built it as torch's loader, and so has asked for none of Potluck's additions."""
    return bool(vars(loader).get("_is_adopted"))


def mark_adopted(loader: TorchLoader[Any], is_so: bool = True) -> None:
    vars(loader)["_is_adopted"] = is_so


def has_potlucks_state(loader: object) -> bool:
    """Whether it is a loader whose only `state_dict` is Potluck's."""
    owners = {cls for cls in type(loader).__mro__ if "state_dict" in vars(cls)}
    return owners - {Adopted} == {DataLoader}


def proxy_of(loader: TorchLoader[Any]) -> Any:
    """Return the loader, or a proxy of it, with each of Potluck's options under its own name."""
    if not isinstance(loader, Adopted) or isinstance(loader, _Proxy):
        return loader
    proxy: Any = object.__new__(_proxy_class(type(loader)))  # type: ignore[arg-type]
    object.__setattr__(proxy, "__dict__", vars(loader))
    object.__setattr__(proxy, "_proxied_loader", loader)
    return proxy


def unwrap(loader: object) -> Any:
    """Return the loader that a proxy stands for. Anything else is returned as it is."""
    return loader._proxied_loader if isinstance(loader, _Proxy) else loader


@functools.cache
def _proxy_class(cls: type) -> type:
    names = {"__slots__": ("_proxied_loader",), **{name: _option(name) for name in _PROXIED}}
    return types.new_class(cls.__name__, (_Proxy, cls), exec_body=lambda body: body.update(names))


def _option(name: str) -> property:
    key = f"_potluck_{name}"
    return property(
        lambda proxy: vars(proxy).get(key, OPTIONS[name]),
        lambda proxy, value: vars(proxy).update({key: value}),
    )


def construct(loader: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> bool:
    """Build the loader as Potluck's. False if torch's constructor has to run, as when Potluck's called it."""
    cls = type(loader)
    if issubclass(cls, _Proxy) or (issubclass(cls, DataLoader) and not issubclass(cls, Adopted)):
        return False
    if not _change_class(loader):
        return False
    (DataLoader if cls is TorchLoader else Adopted).__init__(loader, *arguments, **named)
    mark_adopted(loader)
    return True


def finish(loader: TorchLoader[Any], tunes: bool) -> None:
    """Apply `potluck run`'s `--tune` to a loader that has just been built, and start counting totals."""
    if not isinstance(loader, DataLoader):
        return
    if tunes and loader.num_workers > 0 and not options.disabled():
        if isinstance(loader.dataset, IterableDataset):
            say_once("tune", "--tune leaves an IterableDataset's workers alone: its output depends on them.")
        else:
            loader.num_workers = "auto"  # type: ignore[assignment]
    if totals.is_open():
        from potluck.integrations import tracking

        tracking.start()


def adopt(loader: TorchLoader[Any]) -> bool:
    """Make a loader Potluck's that torch has already built. False if its class doesn't allow that."""
    if not isinstance(loader, DataLoader):
        if not _change_class(loader):
            return False
        _add_attributes(loader)
    return True


def note_torch_iterator(loader: object) -> None:
    cls, known = type(loader), [base._get_iterator for base in (TorchLoader, DataLoader, Adopted)]
    if issubclass(cls, TorchLoader) and cls._get_iterator not in known:
        leave_alone(cls, "it has iterators of its own")


def leave_alone(cls: type, why: str) -> None:
    say_once(f"class {cls.__qualname__}", f"{cls.__name__} runs without Potluck, because {why}.")
    totals.note_bypass(cls.__name__)


def _change_class(loader: TorchLoader[Any]) -> bool:
    if type(loader) is TorchLoader:
        object.__setattr__(loader, "__class__", DataLoader)
        return True
    children = [c for c in type(loader).__mro__ if TorchLoader in c.__bases__ and c is not DataLoader]
    existing = _instances(tuple(children)) if children else []
    try:
        for child in children:
            child.__bases__ = tuple(Adopted if base is TorchLoader else base for base in child.__bases__)
    except TypeError as error:
        leave_alone(type(loader), f"its base class can't be replaced ({' '.join(str(error).split())})")
        return False
    for other in existing:
        if other is not loader and "_runtime" not in vars(other):
            _add_attributes(other)
            other._disabled, other.share = True, "none"  # It must go on as torch's.
    return True


def _instances(classes: tuple[type, ...]) -> list[Any]:
    """Return the loaders of these classes built before `install()`. Their base changes too."""
    family = list(classes)
    for cls in family:
        family += type.__subclasses__(cls)
    return [thing for thing in gc.get_referrers(*family) if issubclass(type(thing), classes)]


def _add_attributes(loader: TorchLoader[Any]) -> None:
    """Give a loader that torch has built the attributes that Potluck's constructor adds."""
    default = DataLoader(range(1))  # type: ignore[arg-type, var-annotated]
    for name, value in vars(default).items():
        if name not in OPTIONS and not name.startswith("__"):
            vars(loader).setdefault(name, value)
    for name in OPTIONS:
        setattr(proxy_of(loader), name, getattr(default, name))
    mark_adopted(loader)
