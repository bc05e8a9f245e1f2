"""Whether Potluck's iterators can serve a loader. Where they can't, the loader uses torch's."""

import functools
import inspect
import multiprocessing
import threading
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import dataloader

from potluck.context.torch_internals import changed_name, torch_worker
from potluck.decode.formats import pillow_too_old
from potluck.machine.linux import unsupported


def unmet(workers: int, context: Any) -> str | None:
    """Return why a loader with these workers and this `multiprocessing_context` needs torch's iterators."""
    return unsupported() or _unknown_library() or (_bad_context(context) if workers and context else None)


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw a base seed as torch's iterators do."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def process_group() -> tuple[int, int] | None:
    """Return the number of ranks and this process's rank, if `torch.distributed` has been initialised."""
    return (dist.get_world_size(), dist.get_rank()) if dist.is_available() and dist.is_initialized() else None


def _bad_context(context: Any) -> str | None:
    """Return why a context is unusable. Only `multiprocessing`'s own processes can be handed a socket."""
    process = getattr(context, "Process", None)
    is_process = isinstance(process, type) and issubclass(process, BaseProcess)
    if is_process and context.get_start_method() in multiprocessing.get_all_start_methods():
        return None
    return f"its multiprocessing_context ({type(context).__name__}) starts no multiprocessing.Process"


@functools.cache
def _unknown_library() -> str | None:
    if reason := pillow_too_old():
        return reason
    if name := changed_name():
        return f"torch {torch.__version__} has changed {name}"
    try:
        torch_worker.WorkerInfo(id=0, num_workers=1, seed=0, dataset=None)
        if not _torch_draws_as_known():
            return f"torch {torch.__version__} draws its seeds in another order than Potluck does"
    except Exception as error:  # It is torch's private code, so anything may have changed.
        return f"the iterators of torch {torch.__version__} have changed ({type(error).__name__}: {error})"
    return None


class _DrawingSampler:
    """A sampler that makes one draw whenever it is started, and records it."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.draws: list[int] = []

    def __iter__(self) -> Iterator[list[int]]:
        self.draws.append(draw_seed(self.generator))
        return iter(())


def _torch_draws_as_known() -> bool:
    """Start two epochs with the part of torch's iterators that draws, and compare with Potluck's order.

    That order is: the sampler, the base seed, and the sampler again for each epoch of the workers. All of it
    comes from the loader's generator, so the global one must not move.
    """
    sampler, generator = _DrawingSampler(), torch.Generator().manual_seed(0)
    loader: dataloader.DataLoader[Any] = object.__new__(dataloader.DataLoader)
    construct = inspect.unwrap(dataloader.DataLoader.__init__)  # Past the patch of `install()`.
    construct(loader, (), batch_sampler=sampler, generator=sampler.generator)
    with torch.device("cpu"):
        before = torch.get_rng_state()
        iterator: Any = dataloader._BaseDataLoaderIter(loader)
        iterator._reset(loader, first_iter=True)
        iterator._reset(loader)
        expected = [draw_seed(generator) for _ in range(5)]
        found = [*sampler.draws[:1], iterator._base_seed, *sampler.draws[1:], draw_seed(sampler.generator)]
        if threading.active_count() == 1 and not torch.equal(before, torch.get_rng_state()):
            torch.set_rng_state(before)
            return False
    has_attributes = loader._auto_collation and loader._index_sampler is sampler
    return found == expected and has_attributes and loader._IterableDataset_len_called is None
