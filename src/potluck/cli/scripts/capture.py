"""Getting at the loaders of a script or a function, without letting it train."""

import _thread
import contextlib
import importlib
import multiprocessing
import operator
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from potluck.cli.scripts.found import FoundLoader, being_built, script_frames
from potluck.cli.scripts.script import as_main, command_line, describe, output_to_standard_error
from potluck.machine.notices import printable
from potluck.machine.timeouts import timeouts

Use = Callable[[list[FoundLoader]], tuple[list[str], int]]  # It returns lines to print, and an exit status.

USE_A_FUNCTION = "Name a function that returns the loader instead, as in `potluck tune data:make_loader`."

_MOST_STOPS = 3  # Of a script that catches everything and reads again.


def with_loaders(target: str, arguments: Sequence[str], use: Use) -> int:
    """Call `use` with the target's loaders, while its files and modules are still as it set them up.

    Print its lines and return its exit status. A script that won't unwind afterwards ends this process.
    """
    with output_to_standard_error() as output:

        def answer(found: list[FoundLoader]) -> int:
            lines, status = use(found)
            print(*map(printable, lines), sep="\n", file=output, flush=True)
            return status

        return _run_target(target, arguments, answer)


def _run_target(target: str, arguments: Sequence[str], use: Callable[[list[FoundLoader]], int]) -> int:
    if os.path.exists(target) or not (match := re.fullmatch(r"(.+):([\w.]+)", target)):
        with as_main(target, arguments) as script:
            return _Interception(target, use).run(script)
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
    """Temporary patches that record each loader as it is built, and stop the script when it reads one."""

    def __init__(self, name: str, use: Callable[[list[FoundLoader]], int]) -> None:
        self._name, self._use = name, use
        self._pid = os.getpid()
        self._found: list[FoundLoader] = []
        self._patches: dict[tuple[Any, str], tuple[Any, Any]] = {}  # The original, and its replacement.
        self._is_done = False
        self._stops = 0
        self._status = 1
        self._error: BaseException | None = None
        self._watchdog = threading.Timer(timeouts.script_exit_s, self._exit)
        self._watchdog.daemon = True

    def run(self, script: Callable[[], None]) -> int:
        before = _awaited_at_exit()
        try:
            self._patch()
            self._run(script)
            self._use_loaders()
        finally:
            if not self._is_done or _awaited_at_exit() <= before:  # Or they might train, or never end.
                self._set_patches(on=False)
                self._watchdog.cancel()
        error, self._error = self._error, None
        if error is not None:
            raise error
        return self._status

    def _run(self, script: Callable[[], None]) -> None:
        try:
            script()
        except BaseException as error:
            if self._is_done or (isinstance(error, SystemExit) and not error.code):
                return
            if isinstance(error, KeyboardInterrupt):
                raise
            raise ValueError(f"{self._name} {_how_it_failed(error)}") from error

    def _use_loaders(self, refusal: str = "ended without building a DataLoader") -> None:
        if self._is_done:
            return
        self._is_done = True
        try:
            if not self._found:
                raise ValueError(f"{self._name} {refusal}. {USE_A_FUNCTION}")
            self._set_patches(on=False)
            self._status = self._use(self._found)
        except BaseException as error:  # Kept from the script's own handlers.
            self._error = error
        self._set_patches(on=True)  # For a script that catches everything and carries on.
        self._watchdog.start()

    def _exit(self) -> NoReturn:
        """End the process, as the script won't."""
        message = f"potluck: {self._name} did not stop when it was told to, so it was ended.\n"
        if self._error is not None:
            message += f"potluck: {printable(str(self._error) or type(self._error).__name__)}\n"
        with contextlib.suppress(OSError):
            os.write(2, message.encode(errors="backslashreplace"))
        for process in multiprocessing.active_children():
            process.terminate()
        os._exit(self._status)

    def _stop(self) -> NoReturn:
        if os.getpid() != self._pid:
            sys.exit(f"potluck: {self._name} reads its loader in another process. {USE_A_FUNCTION}")
        self._use_loaders("builds its loaders in other processes")
        self._stops += 1
        if self._stops > _MOST_STOPS:
            self._exit()
        if threading.current_thread() is not threading.main_thread():
            _thread.interrupt_main()
            raise SystemExit
        raise _Stop

    def _patch(self) -> None:
        construct = DataLoader.__init__

        def constructor(loader: DataLoader[Any], *arguments: Any, **options: Any) -> None:
            construct(loader, *arguments, **options)
            self._found.append(FoundLoader.built_here(loader))
            self._intercept_reading(type(loader))

        # Lightning reads a constructor's signature to rebuild the loader.
        constructor.__wrapped__ = construct  # type: ignore[attr-defined]
        self._replace(DataLoader, "__init__", constructor)
        for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            self._replace(module, "start_processes", lambda *_, **__: self._stop())

    def _intercept_reading(self, cls: type[Any]) -> None:
        """Patch `__iter__` in each class that defines it, because a subclass's need not call torch's."""
        for owner in cls.__mro__:
            if issubclass(owner, DataLoader) and "__iter__" in vars(owner):
                self._replace(owner, "__iter__", self._reader(vars(owner)["__iter__"]))

    def _reader(self, original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def read(loader: DataLoader[Any]) -> Any:
            frames = script_frames()
            if any(being_built(frame) is loader for frame in frames):  # Some make their one iterator there.
                return original(loader)
            for one in self._found:
                if one.loader is loader:
                    one.note_read(frames)
            return original(loader) if self._may_lead_to_training(frames) else self._stop()

        return read

    def _may_lead_to_training(self, frames: list[FrameType]) -> bool:
        """Whether Lightning is validating, which it does before it asks for the training loader."""
        names = {f.f_code.co_name for f in frames if "lightning" in f.f_globals.get("__name__", "")}
        is_wanted = "validate" in names and not any(one.training_score > 0 for one in self._found)
        return not self._is_done and (is_wanted or "_run_sanity_check" in names)

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        if (owner, name) not in self._patches:
            self._patches[owner, name] = vars(owner)[name], value
            setattr(owner, name, value)

    def _set_patches(self, on: bool) -> None:
        for (owner, name), (original, replacement) in self._patches.items():
            setattr(owner, name, replacement if on else original)


def _awaited_at_exit() -> set[object]:
    """Return the threads and processes for which Python waits before it exits."""
    running: list[Any] = [*threading.enumerate(), *multiprocessing.active_children()]
    return {one for one in running if not one.daemon}


def _how_it_failed(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        reason = f"with status {error.code}" if isinstance(error.code, int) else f"saying: {error.code}"
        return f"exited before it read from a loader, {reason}"
    hint = " The dataset is empty." if "num_samples=0" in str(error) else ""
    return f"failed before it read from a loader: {describe(error)}.{hint}"
