"""Stacking a worker's samples into a batch buffer, or having them made there in the first place."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from potluck.context.plain_tensors import is_unobserved
from potluck.loader.batches import columns
from potluck.loader.batches.buffers import WorkerBuffers
from potluck.loader.batches.packing import SMALL
from potluck.machine import forks
from potluck.machine.linux import bytes_at
from potluck.transforms import kernels


class Stacker:
    """Gives a worker's batch its tensor in a batch buffer, and each sample its slot in that tensor."""

    def __init__(self, buffers: WorkerBuffers) -> None:
        self._buffers = buffers
        self._fork_count = forks.count()
        self.expect(0)

    def expect(self, rows: int) -> None:
        """Forget the last batch. The next has this many samples that nothing but the collation will see."""
        self._expected = rows
        self._whole: torch.Tensor | None = None
        self._kind: object = None
        self._rows: list[tuple[torch.Tensor, memoryview]] = []
        self._taken = 0
        self._columns: list[columns.Column] = []
        # A buffer that is in use at a fork is never reused, so a dataset that forks gets none in advance.
        self._has_forked, self._fork_count = forks.count() != self._fork_count, forks.count()

    def move_in(self, samples: list[Any], row: int, rows: int) -> bool:
        """Move a sample's large arrays to their batches at once. Return whether later samples should follow.

        They are still in the cache, and the next sample gets their memory. Only the default collation may see
        `samples` afterwards. Row 0 decides which batches there are.
        """

        def move(array: Any) -> Any:
            if (tensor := columns.unshared_tensor(array)) is None:
                return array
            column = next((column for column in self._columns if column.fits(row, tensor)), None)
            if column is None and row == 0:
                self._columns.append(
                    column := columns.Column(self.allocate((rows, *tensor.shape), tensor.dtype))
                )
            return column.move(row, tensor, type(array)) if column else array

        if kernels.path and not self._has_forked and is_unobserved():
            with torch._C.DisableTorchFunctionSubclass():
                columns.replace_large_arrays(samples, row, move)
        return bool(self._columns)

    def next_row(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[torch.Tensor, memoryview] | None:
        """Return the next sample's slot, as a tensor and as bytes, or None if the sample can't have one."""
        if self._taken == self._expected:
            return None
        if self._whole is None:
            self._lay_out(shape, dtype)
        if self._kind != (shape, dtype):
            return None
        self._taken += 1
        return self._rows[self._taken - 1]

    def _lay_out(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        size = math.prod(shape) * dtype.itemsize
        self._kind, self._whole = (shape, dtype), self.allocate((self._expected, *shape), dtype)
        memory = bytes_at(self._whole.data_ptr(), self._whole.nbytes)
        self._rows = [(row, memory[n * size : (n + 1) * size]) for n, row in enumerate(self._whole.unbind())]

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if (size := math.prod(shape) * dtype.itemsize) <= SMALL:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.empty(0, dtype=dtype, device="cpu").set_(self._storage(size)).resize_(shape)

    def stack(self, samples: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """Stack as torch's collation does in a worker. Return None to leave anything unusual to torch."""
        if len(samples) == self._taken == self._expected and all(
            sample is row for sample, (row, _) in zip(samples, self._rows, strict=True)
        ):
            return self._whole
        if kernels.path and is_unobserved() and (whole := self._stack_large(samples)) is not None:
            return whole
        first = samples[0]
        if first.is_nested or first.is_quantized or first.layout != torch.strided or not first.is_cpu:
            return None
        shape = first.shape
        if not all(isinstance(s, torch.Tensor) and not s.is_nested and s.shape == shape for s in samples):
            return None
        storage = self._storage(len(samples) * first.numel() * first.element_size())
        typed = torch.TypedStorage(wrap_storage=storage, dtype=first.dtype, _internal=True)
        # `new`, because it is the tensor's own class that decides the class of the batch.
        return torch.stack(samples, 0, out=first.new(typed).resize_(len(samples), *shape))  # type: ignore[arg-type]

    def _stack_large(self, samples: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """Stack large plain tensors with a kernel, which passes over those that have been moved in."""
        with torch._C.DisableTorchFunctionSubclass():
            if not columns.are_large_and_alike(samples):
                return None
            if column := next((column for column in self._columns if column.belongs_to(samples)), None):
                self._columns.remove(column)
            else:
                column = columns.Column(self.allocate((len(samples), *samples[0].shape), samples[0].dtype))
            return column.complete(samples)

    def _storage(self, size: int) -> torch.UntypedStorage:
        if size > SMALL and self._buffers.can_allocate(size):
            return self._buffers.allocate(size)[0]
        return torch.UntypedStorage(size, device="cpu")
