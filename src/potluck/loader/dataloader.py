"""The public class. Its arguments, attributes and errors are torch's; only the iterators are new."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

from potluck.client.home import Home
from potluck.context.torch_internals import untraced
from potluck.loader import resume
from potluck.loader.auto import AutoIterator
from potluck.loader.batches.transfer import DeviceIterator
from potluck.loader.config import options, requirements
from potluck.loader.config.loader_config import LoaderConfig
from potluck.loader.local import LocalIterator
from potluck.loader.parallel import ParallelIterator
from potluck.loader.profile.explain import Explanation
from potluck.loader.runtime import LoaderRuntime
from potluck.loader.state.saved import from_dict
from potluck.loader.stats import Stats
from potluck.machine.environment import keep_s, pool_memory
from potluck.machine.notices import say_once

T_co = TypeVar("T_co", covariant=True)

# Called with a loader before it makes an iterator. `potluck run` adds up its totals this way.
iterator_hooks: set[Callable[["DataLoader[Any]"], None]] = set()


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """`torch.utils.data.DataLoader`, with the same arguments and the same batches, bit for bit.

    Args:
        num_workers: With `"auto"`, the workers and the prefetch depth follow the load during training. Each
            sample is then seeded by itself, so the batches don't depend on them, but random augmentation is
            not torch's. An `IterableDataset` gets one worker.
        share: What is shared with this user's other jobs on the machine. The default is `POTLUCK_SHARE`,
            or else `"exact"`.

            - `"exact"`: every result that is equal anyway. The batches are torch's.
            - `"order"`: also the order of a shuffled epoch, for data far larger than memory.
            - `"all"`: also the random augmentation, between jobs with the same steps.
            - `"none"`: nothing. There is no server and no pool, only the kernels.
        on_error: With `"skip"`, a sample that raises is logged and replaced by another of the epoch.
        device: Where batches arrive. For an accelerator they are copied ahead, from page-locked memory.
        cluster: `"auto"` or the address of a running Ray cluster, whose other nodes help while the local
            workers can't keep up. It needs `num_workers="auto"`, and gives the same batches.
    """

    share = options.Option()
    on_error = options.Option()
    device = options.Option()
    cluster = options.Option()

    @untraced
    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        share: str | None = None,
        on_error: str = "raise",
        device: torch.device | str | int | None = None,
        cluster: str | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=options.checked_workers(num_workers, dataset),
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self._disabled = options.disabled()
        self.share = "none" if self._disabled and share is None else options.checked_share(share)
        self.on_error = options.checked_on_error(on_error)
        self.device = options.checked_device(device)
        self.cluster = options.checked_cluster(cluster, self)
        if not self._disabled:
            keep_s()  # A mistake in it is reported now, and not at the first epoch.
        self._runtime = LoaderRuntime(Home.from_environment(), None if self._disabled else pool_memory())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "num_workers":
            value = options.checked_workers(value, getattr(self, "dataset", None))
            if isinstance(value, options.Auto) and getattr(self, "prefetch_factor", 2) is None:
                self.prefetch_factor = 2  # It was made with no workers.
        super().__setattr__(name, value)

    def explain(self) -> Explanation:
        """List each step that has run, its cost, and whether it is shared, fused or left alone, and why."""
        return self._runtime.metrics.explain(self.share)

    def stats(self) -> Stats:
        """Return the totals since the loader was made."""
        return self._runtime.metrics.stats(self, self._runtime.sender)

    def state_dict(self) -> dict[str, Any]:
        """Return the running epoch's position, as of the last batch handed out. It changes nothing."""
        return {} if resume.is_withheld(self) or self._lacks("resuming") else resume.save(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next iterator go on from a state. It also sets the global generators of the CPU.

        Raises:
            ValueError: The state is damaged, too new, or from a loader with other batches.
        """
        is_empty = isinstance(state_dict, dict) and not state_dict
        if not (is_empty or resume.is_withheld(self) or self._lacks("resuming")):
            resume.load(self, resume.fitted(self, from_dict(state_dict)))

    def _lacks(self, feature: str) -> bool:
        """Return whether torch's iterators are in use, and if so log that the feature does nothing."""
        if reason := "POTLUCK_DISABLE is set" if self._disabled else self._unmet():
            say_once(feature, f"{feature} does nothing, because {reason}.")
        return bool(reason)

    def _unmet(self) -> str | None:
        return requirements.unmet(self.num_workers, self.multiprocessing_context)

    def _torchs_iterator(self) -> Any:
        if self.on_error == "skip":
            self._lacks('on_error="skip"')
        batches = super()._get_iterator()  # It forks before the transfer starts CUDA.
        transfer = self._runtime.transfer(LoaderConfig.of(self))
        return DeviceIterator(batches, transfer) if transfer else batches

    @untraced
    def _get_iterator(self) -> Any:
        for hook in iterator_hooks:
            hook(self)
        if self._disabled:
            return self._torchs_iterator()
        if reason := self._unmet():
            say_once(reason, f"using torch's own loader, because {reason}.")
            return self._torchs_iterator()
        config = LoaderConfig.of(self)
        if address := options.cluster_of(self, self.cluster):
            from potluck.cluster.sender import cluster_iterator  # Only a job with a cluster imports it.

            return cluster_iterator(config, self._runtime, address)
        if self.num_workers == 0:
            return LocalIterator(config, self._runtime)
        if config.is_tuned:
            return AutoIterator(config, self._runtime)
        if isinstance(self.num_workers, options.Auto):
            say_once(
                "stream",
                'num_workers="auto" gives an IterableDataset one worker, because what it yields depends on '
                "their number. If it divides its data among workers, give a number.",
            )
        self.check_worker_number_rationality()
        return ParallelIterator(config, self._runtime)
