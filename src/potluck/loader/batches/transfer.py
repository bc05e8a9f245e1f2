"""`device=`: taking batches to a device.

For an accelerator a batch is *staged* in page-locked memory, *sent* on a side stream, and *received* on the
trainer's stream. Staging makes a copy, so no transfer ever reads a batch buffer. torch's allocator keeps the
staged memory until the copy from it is done.
"""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

_WITH_STREAMS = ("cuda", "xpu")
_ATOMS = (str, bytes, bytearray, int, float, type(None), type)


class PendingBatch(NamedTuple):
    """A batch whose copies to the device have been started on the side stream."""

    batch: Any
    copies: list[torch.Tensor]
    done: Any  # An event on the side stream.


class Transfer:
    """Copies batches to one device. It lasts as long as its loader, as torch caches memory for each stream.

    Making one starts the accelerator, so it must wait until the workers have been forked. Each method selects
    the device, or pinning and switching streams would make a context on the thread's current one.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Not `torch.Stream`: its events set the thread's device when they are freed, which makes a context.
        self._api: Any = torch.get_device_module(device) if device.type in _WITH_STREAMS else None
        self._stream = self._api.Stream(device) if self._api else None
        self.is_async = self._stream is not None

    def stage(self, batch: Any) -> Any:
        """Copy a batch to page-locked memory. The only method that another thread may call."""
        with self._api.device(self.device):
            return _mapped(batch, lambda item: _pinned_copy(item) if _is_plain(item) else item)

    def send(self, staged: Any) -> PendingBatch:
        """Start copying a staged batch on the side stream."""
        assert self._stream is not None
        copies = []

        def start_copy(item: Any) -> Any:
            if not _is_plain(item):
                return item
            copies.append(item.to(self.device, non_blocking=True))
            return copies[-1]

        with self._api.device(self.device), self._api.stream(self._stream):
            return PendingBatch(_mapped(staged, start_copy), copies, self._stream.record_event())

    def receive(self, sent: PendingBatch) -> Any:
        """Make the current stream wait for this batch's copies, but not for the next batch's."""
        with self._api.device(self.device):
            stream = self._api.current_stream(self.device)
            stream.wait_event(sent.done)
            for tensor in sent.copies:
                tensor.record_stream(stream)  # Or its memory could go to a later copy while a step reads it.
            return self._move_blocking(sent.batch)

    def move(self, batch: Any) -> Any:
        """Stage, send and receive a batch in one call."""
        return self.receive(self.send(self.stage(batch))) if self.is_async else self._move_blocking(batch)

    def _move_blocking(self, batch: Any) -> Any:
        """Move a batch with blocking copies on the caller's stream, which is safe for any memory."""
        return _mapped(batch, lambda item: item.to(self.device))


class DeviceIterator(Iterator[Any]):
    """One of torch's own iterators, with its batches on the device."""

    def __init__(self, batches: Any, transfer: Transfer) -> None:
        self._batches, self._transfer = batches, transfer

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        return self._transfer.move(next(self._batches))


def resolved(device: torch.device) -> torch.device:
    """Return the device with its index, which for `"cuda"` is the current one. Raise if it is missing."""
    if device.type not in _WITH_STREAMS:
        return device
    there = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    count = torch.accelerator.device_count() if there and there.type == device.type else 0
    if (device.index or 0) >= count:
        raise RuntimeError(f"device='{device}' can't be used: torch finds {count} of that type here.")
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    return torch.device(device.type, index)


def _pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Pin a copy, even of a pinned tensor, whose owner could refill it while it is being sent."""
    return (tensor.clone() if tensor.is_pinned() else tensor).pin_memory()


def _is_plain(item: Any) -> bool:
    """Test for a dense CPU tensor. An expanded one can't be pinned, and a graph keeps its stream."""
    if not isinstance(item, torch.Tensor) or not item.is_cpu or item.layout != torch.strided:
        return False
    return not (item.is_nested or item.is_quantized or item.requires_grad or 0 in item.stride())


def _mapped(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a batch's tensors and objects with a `to`. Containers that change are copied."""
    if isinstance(batch, _ATOMS):
        return batch
    if isinstance(batch, torch.Tensor | PackedSequence):  # The latter's sizes must stay on the CPU.
        return change(batch)
    if isinstance(batch, Mapping):
        return _mapped_mapping(batch, change)
    if isinstance(batch, tuple | MutableSequence):
        return _mapped_sequence(batch, change)
    if callable(getattr(type(batch), "to", None)):
        moved = change(copied := copy.copy(batch))
        return copied if moved is None else moved  # It may move in place.
    return _mapped_object(batch, change)


def _changed(items: Any, change: Callable[[Any], Any]) -> dict[Any, Any]:
    return {key: new for key, old in items if (new := _mapped(old, change)) is not old}


def _mapped_mapping(batch: Mapping[Any, Any], change: Callable[[Any], Any]) -> Any:
    if not (changed := _changed(batch.items(), change)):
        return batch
    if isinstance(batch, MutableMapping):
        return _with(batch, changed)
    try:
        return type(batch)({**batch, **changed})  # type: ignore[call-arg]
    except TypeError:
        return {**batch, **changed}


def _mapped_sequence(batch: Any, change: Callable[[Any], Any]) -> Any:
    if not (changed := _changed(enumerate(batch), change)):
        return batch
    if not isinstance(batch, tuple):
        return _with(batch, changed)
    items = [changed.get(place, item) for place, item in enumerate(batch)]
    kind: Any = type(batch)
    return kind(*items) if hasattr(batch, "_fields") else kind(items)


def _with(container: Any, changed: dict[Any, Any], assign: Callable[..., None] = operator.setitem) -> Any:
    copied = copy.copy(container)
    for key, item in changed.items():
        assign(copied, key, item)
    return copied


def _mapped_object(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Change an object's attributes: of an unknown class only tensors, as others could lead anywhere."""
    if dataclasses.is_dataclass(batch):
        items = [(field.name, getattr(batch, field.name, None)) for field in dataclasses.fields(batch)]
    else:
        known = isinstance(batch, SimpleNamespace)
        items = [it for it in getattr(batch, "__dict__", {}).items() if known or torch.is_tensor(it[1])]
    changed = _changed(items, change)
    return _with(batch, changed, object.__setattr__) if changed else batch  # It may be frozen.
