"""Observing one call: its random draws, the files that it uses, and its other side effects.

An audit hook, stand-ins for a few of Python's functions, and the patched decoders show the files. What other
C code reads shows only as bytes in the thread's read counter.
"""

import contextlib
import functools
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from potluck.cache.files import File
from potluck.cache.values import Unshareable
from potluck.context import generator_memory
from potluck.context.fetch import Fetch
from potluck.machine.read_counter import ReadCounter
from potluck.memo import libraries, packages
from potluck.memo.files import CONTENT, HOME, KIND, WORKING_FOLDER, UsedFiles
from potluck.patches.stand_ins import Handler, StandIn

_WRITES = "it writes files"
_EVENTS = {
    **dict.fromkeys(("os.listdir", "os.scandir"), "it lists a folder; list it outside, and pass the paths"),
    **dict.fromkeys(("open", "os.remove", "os.rename", "os.mkdir"), _WRITES),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"), "it starts a process"),
    **dict.fromkeys(("socket.connect", "sqlite3.connect"), "it opens a connection"),
    **dict.fromkeys(("fcntl.flock", "fcntl.lockf"), "it locks a file"),
    **dict.fromkeys(("_thread.start_new_thread", "_thread.start_joinable_thread"), "it starts a thread"),
    "os.chdir": "it changes the working folder",
}
# What these modules do during a call has no bearing on its result. `File` reopens files for deferred decodes.
# Reading ahead hands a decoder the copy of a file that it has reported.
# The client lies behind the `Store` protocol and can't be imported here, so a test checks its name.
IGNORED_MODULES = ("logging.", f"{File.__module__}.", "potluck.ahead.", "potluck.client.")
_ARRAY_READERS = ("PIL.", "nibabel.", "tifffile.", "wave.")  # What they read holds no paths.
_RAW_READS = ("read", "readall", "readinto")


class _Active(threading.local):
    watch: "CallWatch | None" = None


active = _Active()
_add_hook_once = functools.cache(sys.addaudithook)
_watching: dict[int, "CallWatch"] = {}  # By process, since the stand-ins serve one thread at a time.


class CallWatch:
    """Observes one call of a shared function, and notes its files in `used`."""

    def __init__(self, used: UsedFiles) -> None:
        self._used = used
        self.is_paused = False
        self._decoder_opens = 0
        self._undo = contextlib.ExitStack()
        self.opened: set[str] = set()  # In Python or by a decoder, where each read is accounted for.
        self.may_hold_paths: set[str] = set()  # Those of them that no reader of images or sound has opened.
        self.drew_from: str | None = None
        self.refusal: str | None = None
        self.unseen_bytes: int | None = None  # Read by unknown code. None if the system doesn't count.

    def run(self, fetch: Fetch, call: Callable[[], Any]) -> Any:
        _add_hook_once(_hook)  # It can't be removed, so only a process that computes a shared call gets it.
        states, self._counter = _generator_states(), ReadCounter()
        with self._undo as undo:
            undo.callback(self._counter.close)
            if _watching.setdefault(os.getpid(), self) is self:
                undo.callback(_watching.pop, os.getpid(), None)
                _install_stand_ins(undo)
            else:
                self.refusal = "another thread was computing a shared function"
            active.watch, fetch.on_open, fetch.run_handler = self, self._on_decoder_open, self._run_handler
            try:
                value = call()
            finally:
                active.watch = fetch.on_open = fetch.run_handler = None
            self.unseen_bytes = self._counter.read()
        after = _generator_states()
        self.drew_from = next((name for name in after if after[name] != states[name]), None)
        return value

    def on_event(self, event: str, details: tuple[Any, ...]) -> None:
        if event != "open" or details[2] & (os.O_WRONLY | os.O_RDWR):
            self._refuse(_EVENTS[event])
        else:
            self.ask(CONTENT, details[0])

    def on_open(self, original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        """Open a file, hash it through the same descriptor, and account for each read of it."""
        if isinstance(file, int) or kwargs.get("opener"):
            return original(file, *args, **kwargs)
        try:
            with self._paused():
                opened = original(file, *args, **kwargs)
        except OSError:
            self.ask(CONTENT, file)
            raise
        raw = getattr(getattr(opened, "buffer", opened), "raw", opened)
        if type(raw) is not io.FileIO or raw.writable():
            self._refuse(_WRITES if type(raw) is io.FileIO else "`open` has been replaced")
            return opened
        self.ask(CONTENT, raw.name, raw.fileno())
        self.opened.add(os.fsdecode(raw.name))
        if isinstance(opened, io.TextIOBase) or not _is_called_by(_ARRAY_READERS):
            self.may_hold_paths.add(os.fsdecode(raw.name))
        for name in _RAW_READS:
            setattr(raw, name, functools.partial(self.on_known_read, getattr(raw, name)))
            self._undo.callback(delattr, raw, name)
        return opened

    def on_known_read(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        data = original(*args, **kwargs)
        if active.watch is self:  # The counter is this thread's.
            self._counter.excluded += data if isinstance(data, int) else len(data or b"")
        return data

    def on_numpy_read(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        file = args[0] if args else None
        is_known = isinstance(file, str | bytes | os.PathLike) or getattr(file, "name", None) in self.opened
        with self._counter.excluding() if is_known else contextlib.nullcontext():
            return original(*args, **kwargs)

    def on_pread(self, original: Any, *args: Any) -> Any:
        is_ours = next(_callers()).startswith("potluck.")
        return self.on_known_read(original, *args) if is_ours else original(*args)

    def on_hdf5_open(self, original: Any, parent: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(parent, *args, **kwargs)
        try:
            libraries.check_hdf5_object(found, parent)
        except Unshareable as refusal:
            self._refuse(str(refusal))
        return found

    def on_import(self, original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        """Refuse the call if a library finds the user's code by its name, since no key covers that code."""
        is_relative = args[3] if len(args) > 3 else kwargs.get("level")
        with self._paused():
            module = original(name, *args, **kwargs)
            is_users = not is_relative and packages.version_of(name) is None
        if is_users:
            self._refuse(f"a library finds your module {name} by its name; build that object outside")
        return module

    def on_pythons_own(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self._paused():
            return original(*args, **kwargs)

    def _on_decoder_open(self, path: Any) -> None:
        self._decoder_opens += 1
        self.opened.add(os.fsdecode(path))
        self.ask(CONTENT, path)

    def _run_handler(self, handler: Handler, *arguments: Any) -> Any:
        """Run a patched function. If it names the file that it opens, that explains its reads."""
        opens = self._decoder_opens
        with self._counter.excluding(only_if=lambda: self._decoder_opens > opens):
            return handler(*arguments)

    def ask(self, about: str, path: Any, fd: int | None = None) -> None:
        if isinstance(path, str | bytes | os.PathLike) and not self.refusal and self._is_the_calls_doing():
            try:
                with self._paused():
                    self._used.ask(about, path, fd)
            except Unshareable as refusal:
                self._refuse(str(refusal))

    def _refuse(self, reason: str) -> None:
        if self._is_the_calls_doing():
            self.refusal = self.refusal or reason
            self._used.close()  # A copy of a descriptor would keep the call's lock on the file.

    def _is_the_calls_doing(self) -> bool:
        return not self.is_paused and not _is_called_by(IGNORED_MODULES)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            with self._counter.excluding():
                yield
        finally:
            self.is_paused = was_paused


class _Watched(StandIn):
    """One of Python's functions, whose calls go to a method of this thread's watch."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (watch := active.watch) is None or watch.is_paused:
            return self.__wrapped__(*args, **kwargs)
        return cast(Any, self._handler)(watch, self.__wrapped__, *args, **kwargs)


def _is_called_by(packages: tuple[str, ...]) -> bool:
    return any(f"{name}.".startswith(packages) for name in _callers())


def _callers() -> Iterator[str]:
    """Yield the module of each frame between here and the start of the watched call, other than this one."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not CallWatch.run.__code__:
        if frame.f_globals is not globals():
            yield str(frame.f_globals.get("__name__"))
        frame = frame.f_back


def _asking(about: str) -> Callable[..., Any]:
    """Return the handler of a function that asks this about its path, or about no path."""

    def handler(watch: CallWatch, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch.ask(about, args[0] if args else kwargs.get("path", ""))
        return original(*args, **kwargs)

    return handler


_STAND_INS: list[tuple[str, str, Callable[..., Any]]] = [
    *((module, "open", CallWatch.on_open) for module in ("builtins", "io")),
    *(("numpy", name, CallWatch.on_numpy_read) for name in ("fromfile", "loadtxt", "genfromtxt")),
    *(("os", name, _asking(KIND)) for name in ("stat", "lstat", "readlink", "access")),
    ("os", "pread", CallWatch.on_pread),
    ("os", "getcwd", _asking(WORKING_FOLDER)),
    ("os.path", "expanduser", _asking(HOME)),
    ("h5py.h5f", "open", _asking(CONTENT)),
    ("h5py.h5o", "open", CallWatch.on_hdf5_open),
    ("builtins", "__import__", CallWatch.on_import),
    ("_frozen_importlib", "_find_and_load", CallWatch.on_import),
    ("linecache", "updatecache", CallWatch.on_pythons_own),
]


_made: dict[tuple[str, str], _Watched] = {}


def _install_stand_ins(undo: contextlib.ExitStack) -> None:
    for module_name, name, method in _STAND_INS:
        if module := sys.modules.get(module_name):
            original, stand_in = getattr(module, name), _made.get((module_name, name))
            if stand_in is None or stand_in.__wrapped__ is not original:
                stand_in = _made[module_name, name] = _Watched(original, method, module.__name__, name)
            undo.callback(setattr, module, name, original)
            setattr(module, name, stand_in)


def _hook(event: str, details: tuple[Any, ...]) -> None:
    if event in _EVENTS and (watch := active.watch) is not None:
        watch.on_event(event, details)


def _generator_states() -> dict[str, object]:
    of_python, of_numpy = generator_memory.snapshots()
    of_torch = torch.default_generator.get_state().numpy().tobytes()
    return {"torch's": of_torch, "Python's": of_python, "NumPy's": of_numpy}
