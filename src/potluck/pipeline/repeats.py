"""The fast path for running a prepared chain on an image that needs neither the pool nor timing."""

from collections.abc import Callable
from typing import Any

from PIL import Image

from potluck.context.fetch import Fetch
from potluck.decode.images import packed_pixels
from potluck.pipeline import cached_run
from potluck.pipeline.state import PipelineState
from potluck.transforms.engine.chain import run_chain
from potluck.transforms.engine.prepared import Prepared
from potluck.transforms.engine.small_images import SmallImagePlan
from potluck.transforms.views.lookup_table import BatchSlot
from potluck.transforms.views.view import packed_storage

_LONGEST = 1 << 16
_STORAGE = type(Image.new("L", (1, 1)).im)


def run(
    compose: Any, prepared: Prepared, value: Any, fetch: Fetch, state: PipelineState, sealed: bool
) -> Any:
    """Run the chain's compiled form if the value allows it, and `cached_run.run` otherwise."""
    if not (
        type(value) is Image.Image
        and fetch.profiler.may_skip_run()
        and _is_ordinary(value, fetch)
        and (compiled := prepared.compiled_for(value.mode, packed_pixels, fetch.counters))
    ):
        return cached_run.run(prepared.steps, value, fetch, sealed)
    fetch.profiler.start_run()
    slot = state.slot if sealed else None
    if id(compose) not in state.repeats and type(value._im) is _STORAGE:
        shifts = compiled.small_image_plan(value.size)
        state.repeats[id(compose)] = (
            _repeat_for(compose, prepared, shifts, value, fetch, slot) if shifts else None
        )
    return _finish(prepared, compiled.run_on(value, slot), fetch)


def _is_ordinary(image: Image.Image, fetch: Fetch) -> bool:
    """Return False if the image is empty or enormous, or if the pool may hold a node of it."""
    width, height = image.size
    pooled = type(image._im) is not _STORAGE and fetch.store and fetch.store.plan.look_up
    return 0 < width <= _LONGEST and 0 < height <= _LONGEST and not pooled


def _finish(prepared: Prepared, tensor: Any, fetch: Fetch) -> Any:
    rest = prepared.rest()
    return tensor if rest is None else run_chain(rest, tensor, packed_pixels, fetch.counters, None)


def _repeat_for(
    compose: Any,
    prepared: Prepared,
    shifts: SmallImagePlan,
    like: Image.Image,
    fetch: Fetch,
    slot: BatchSlot | None,
) -> Callable[[Any], tuple[Any] | None]:
    """Return a function that runs the chain on images of this mode and size, or declines before any draw."""
    mode, size, listed, holds = like.mode, like.size, compose.transforms, prepared.holds
    counters, is_whole = fetch.counters, prepared.rest() is None

    def repeat(image: Any) -> tuple[Any] | None:
        if type(image) is not Image.Image or type(storage := image._im) is not _STORAGE:
            return None
        if image._size != size or image._mode != mode or compose.transforms is not listed:
            return None
        if holds is not None and not holds():
            return None
        tensor = shifts.run(packed_storage(storage, mode, size), slot)
        counters.fused += 1
        return (tensor if is_whole else _finish(prepared, tensor, fetch),)

    return repeat
