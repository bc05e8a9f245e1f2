"""Getting at the loaders of a script or a function, without letting it train."""

import _thread
import contextlib
import importlib
import inspect
import operator
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from potluck.cli.scripts.script import as_main, command_line, describe, is_users, output_to_standard_error

T = TypeVar("T")

_USE_A_FUNCTION = "Name a function that returns the loader instead, as in `potluck tune data:make_loader`."


@dataclass
class FoundLoader:
    """A loader that the user's code has built, and where it did so."""

    loader: DataLoader[Any]
    origin: str

    @property
    def shuffles(self) -> bool:
        """Whether its sampler is random, which is the sign of a training loader."""
        batches = self.loader.batch_sampler
        sampler = batches.sampler if type(batches) is BatchSampler else self.loader.sampler
        random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        return random or getattr(sampler, "shuffle", False) is True

    def heading(self, number: int) -> str:
        loader, dataset = self.loader, type(self.loader.dataset).__name__
        with contextlib.suppress(TypeError, NotImplementedError):
            dataset += f" of {len(cast(Sized, loader.dataset)):,}"
        settings = f"batch_size={loader.batch_size}, num_workers={loader.num_workers}"
        return f"Loader {number} ({self.origin}): {dataset}, {'shuffled, ' * self.shuffles}{settings}"


@output_to_standard_error()
def with_loaders(target: str, arguments: Sequence[str], use: Callable[[list[FoundLoader]], T]) -> T:
    """Call `use` with the target's loaders, while its files and modules are still as it set them up."""
    if os.path.exists(target) or not (match := re.fullmatch(r"(.+):([\w.]+)", target)):
        with as_main(target, arguments) as script:
            return cast(T, _Interception(target, use).run(script))
    folder, module = os.getcwd(), match[1]
    if module.endswith(".py"):
        folder, module = os.path.split(os.path.abspath(module.removesuffix(".py")))
    with command_line([match[1], *arguments], folder):
        return use(_loaders_in(_call(module, match[2], target), target))


def _call(module: str, name: str, target: str) -> object:
    try:
        value = operator.attrgetter(name)(importlib.import_module(module))
        return value() if callable(value) else value
    except (Exception, SystemExit) as error:
        raise ValueError(f"{target} failed: {describe(error)}") from error


def _loaders_in(value: object, target: str) -> list[FoundLoader]:
    items: dict[str, object] = {target: value}
    if isinstance(value, Mapping | list | tuple):
        pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
        items = {f"{target}[{key!r}]": item for key, item in pairs}
    if found := [FoundLoader(item, origin) for origin, item in items.items() if isinstance(item, DataLoader)]:
        return found
    raise ValueError(f"{target} gave {type(value).__name__}, not a DataLoader or a list or dict of them.")


class _Stop(BaseException):
    """Raised to unwind the script, as Ctrl-C would."""


class _Interception:
    """Temporary patches that record each loader as it is built, and stop the script at its first read."""

    def __init__(self, name: str, use: Callable[[list[FoundLoader]], Any]) -> None:
        self._name, self._use = name, use
        self._pid = os.getpid()
        self._found: list[FoundLoader] = []
        self._patches: dict[tuple[Any, str], tuple[Any, Any]] = {}  # The original, and its replacement.
        self._is_done = False
        self._result: Any = None
        self._error: BaseException | None = None

    def run(self, script: Callable[[], None]) -> Any:
        try:
            self._patch()
            self._run(script)
            self._use_loaders()
        finally:
            self._set_patches(on=False)
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self, script: Callable[[], None]) -> None:
        try:
            script()
        except BaseException as error:
            if self._is_done or (isinstance(error, SystemExit) and not error.code):
                return
            if isinstance(error, KeyboardInterrupt):
                raise
            raise ValueError(f"{self._name} {_how_it_failed(error)}") from error

    def _use_loaders(self) -> None:
        if self._is_done:
            return
        self._is_done = True
        try:
            if not self._found:
                raise ValueError(f"{self._name} ended without building a DataLoader. {_USE_A_FUNCTION}")
            self._set_patches(on=False)
            self._result = self._use(self._found)
        except BaseException as error:  # Kept from the script's own handlers.
            self._error = error
        self._set_patches(on=True)  # For a script that catches everything and carries on.

    def _stop(self) -> NoReturn:
        if os.getpid() != self._pid:
            sys.exit(f"potluck: {self._name} reads its loader in another process. {_USE_A_FUNCTION}")
        self._use_loaders()
        if threading.current_thread() is not threading.main_thread():
            _thread.interrupt_main()
            raise SystemExit
        raise _Stop

    def _patch(self) -> None:
        construct = DataLoader.__init__

        def constructor(loader: DataLoader[Any], *arguments: Any, **options: Any) -> None:
            construct(loader, *arguments, **options)
            self._found.append(FoundLoader(loader, _caller()))
            self._intercept_reading(type(loader))

        def refuse(*_: Any, **__: Any) -> NoReturn:
            if not self._found and not self._is_done:
                self._is_done = True
                where = f"{self._name} builds its loaders in other processes."
                self._error = ValueError(f"{where} {_USE_A_FUNCTION}")
            self._stop()

        # Lightning reads a constructor's signature to rebuild the loader.
        constructor.__wrapped__ = construct  # type: ignore[attr-defined]
        self._replace(DataLoader, "__init__", constructor)
        for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            self._replace(module, "start_processes", refuse)

    def _intercept_reading(self, cls: type[Any]) -> None:
        """Patch `__iter__` in each class that defines it, because a subclass's need not call torch's."""
        for owner in cls.__mro__:
            if issubclass(owner, DataLoader) and "__iter__" in vars(owner):
                self._replace(owner, "__iter__", self._reader(vars(owner)["__iter__"]))

    def _reader(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda loader: original(loader) if _is_being_built(loader) else self._stop()

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        if (owner, name) not in self._patches:
            self._patches[owner, name] = vars(owner)[name], value
            setattr(owner, name, value)

    def _set_patches(self, on: bool) -> None:
        for (owner, name), (original, replacement) in self._patches.items():
            setattr(owner, name, replacement if on else original)


def _how_it_failed(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        reason = f"with status {error.code}" if isinstance(error.code, int) else f"saying: {error.code}"
        return f"exited before it read from a loader, {reason}"
    hint = " The dataset is empty." if "num_samples=0" in str(error) else ""
    return f"failed before it read from a loader: {describe(error)}.{hint}"


def _being_built(frame: FrameType) -> object:
    return frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None


def _is_being_built(loader: object) -> bool:
    """Whether the loader's constructor is running. Some subclasses make their one iterator there."""
    return any(_being_built(frame) is loader for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _caller() -> str:
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        is_constructor = isinstance(_being_built(frame), DataLoader)
        if is_users(frame.f_code.co_filename) and not is_constructor:
            return f"{os.path.basename(frame.f_code.co_filename)}, line {line}"
    return "a library"
