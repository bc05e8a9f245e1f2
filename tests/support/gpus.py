"""A pretended machine with four GPUs, for what a machine with one or none can't show."""

import contextlib
import threading
from types import SimpleNamespace

import torch

from tests.support.loader_datasets import buffer_of


class PretendedGpus(contextlib.AbstractContextManager):
    """Records copies and waits in `calls`, and in `contexts` the GPUs that CUDA would have set up.

    An event is the number of the last batch that was copied before it.
    """

    def __init__(self, monkeypatch):
        self.calls, self.contexts, self.started = [], set(), False
        self._thread, self._threads = threading.local(), torch.get_num_threads()
        self._plain_to, self._plain_empty = torch.Tensor.to, torch.empty
        self._trainers = SimpleNamespace(wait_event=lambda event: self._use("wait", event))
        patches = {
            torch: {"empty": self._empty},
            torch._C: {"_cuda_hasPrimaryContext": self.contexts.__contains__},
            torch.random: {"fork_rng": lambda *_, **__: contextlib.nullcontext()},
            torch.accelerator: {
                "is_available": lambda: True,
                "current_accelerator": lambda *_, **__: torch.device("cuda"),
                "device_count": lambda: 4,
                "current_device_index": self._current,
                "set_device_index": self._set_device,
            },
            torch.cuda: {
                "is_initialized": lambda: self.started,
                "device_count": lambda: 4,
                "Stream": self._new_stream,
                "device": self._on_device,
                "stream": self._on_stream,
                "current_stream": lambda _: self._trainers,
                "synchronize": self._synchronize,
            },
            torch.Tensor: {
                "pin_memory": lambda tensor: self._pin(tensor),
                "is_pinned": lambda tensor: hasattr(tensor, "pinned"),
                "to": lambda tensor, *given, **named: self._to(tensor, *given, **named),
                "record_stream": lambda tensor, stream: self._record(tensor, stream),
            },
        }
        for owner, functions in patches.items():
            for name, function in functions.items():
                monkeypatch.setattr(owner, name, function, raising=False)

    def __exit__(self, *_):
        torch.set_num_threads(self._threads)

    def _current(self):
        self.started = True
        return getattr(self._thread, "gpu", 0)

    def _use(self, *call):
        self.contexts.add(self._current())
        self.calls.extend([call] if call else [])

    def _set_device(self, gpu):
        self._thread.gpu = gpu
        self._use()

    @contextlib.contextmanager
    def _on_device(self, device):
        before = self._current()
        self._set_device(device.index)
        yield
        self._thread.gpu = before

    def _new_stream(self, device):
        with self._on_device(device):
            return SimpleNamespace(record_event=self._record_event)

    @contextlib.contextmanager
    def _on_stream(self, _):
        self._thread.on_side = True
        yield
        self._thread.on_side = False
        self._use()  # Going back to the last stream sets its device.

    def _record_event(self):
        return next((number for name, number in reversed(self.calls) if name == "copy"), None)

    def _synchronize(self, gpu):
        self.contexts.add(gpu)
        self.calls.append(("synchronize", gpu))

    def _empty(self, *size, device=None, **named):
        return self._plain_empty(*size, device=None if str(device).startswith("cuda") else device, **named)

    def _pin(self, tensor):
        self._use()
        (pinned := tensor.clone()).pinned = True
        return pinned

    def _to(self, tensor, device, non_blocking=False):
        if getattr(device, "type", None) != "cuda":
            return self._plain_to(tensor, device, non_blocking=non_blocking)
        if getattr(tensor, "arrived", False):
            return tensor
        assert (self._thread.on_side, non_blocking, tensor.pinned, buffer_of(tensor)) == (
            True,
            True,
            True,
            None,
        )
        self._use("copy", int(tensor.max()))
        (copy := tensor.clone()).arrived = True
        return copy

    def _record(self, tensor, stream):
        assert stream is self._trainers
        self._use("record", int(tensor.max()))
