"""Stacking a worker's samples into a batch buffer, or having them made there in the first place."""

import math
from collections.abc import Sequence

import torch

from potluck.loader.batches.buffers import WorkerBuffers
from potluck.loader.batches.packing import SMALL
from potluck.machine.linux import bytes_at


class Stacker:
    """Gives a worker's batch its tensor in a batch buffer, and each sample its slot in that tensor."""

    def __init__(self, buffers: WorkerBuffers) -> None:
        self._buffers = buffers
        self.expect(0)

    def expect(self, rows: int) -> None:
        """Forget the last batch. The next has this many samples that nothing but the collation will see."""
        self._expected = rows
        self._whole: torch.Tensor | None = None
        self._kind: object = None
        self._rows: list[tuple[torch.Tensor, memoryview]] = []
        self._taken = 0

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

    def _storage(self, size: int) -> torch.UntypedStorage:
        if size > SMALL and self._buffers.can_allocate(size):
            return self._buffers.allocate(size)[0]
        return torch.UntypedStorage(size, device="cpu")
