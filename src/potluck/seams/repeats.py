"""Running a prepared chain, the short way where the pool and the surveyor have no part in it."""

from typing import Any

from PIL import Image

from potluck.seams import nodes
from potluck.seams.fetch import Fetch
from potluck.seams.pillow import packed_pixels
from potluck.steps.chain import run_chain
from potluck.steps.prepared import Prepared
from potluck.steps.view import Loader, packed

_SMALL = 64 * 64  # Pixels. Packing all of so few costs less than cutting some out first.
_LONGEST = 1 << 16
_STORAGE = type(Image.new("L", (1, 1)).im)


def run(prepared: Prepared, value: Any, fetch: Fetch, sealed: bool) -> Any:
    if (
        type(value) is Image.Image
        and fetch.surveyor.lets_pass()
        and (load := _loader_for(value, fetch))
        and (tail := prepared.tail_for(value.mode, packed_pixels, fetch.tally))
    ):
        fetch.surveyor.meter()
        tensor = tail.run_on(value, load, fetch.outlet if sealed else None)
        return (
            run_chain(rest, tensor, packed_pixels, fetch.tally, None) if (rest := prepared.rest()) else tensor
        )
    return nodes.run(prepared.steps, value, fetch, sealed)


def _loader_for(image: Image.Image, fetch: Fetch) -> Loader | None:
    """None if the image is empty or enormous, or if the pool may hold a node of it."""
    width, height = image.size
    if not (0 < width <= _LONGEST and 0 < height <= _LONGEST):
        return None
    if type(image._im) is _STORAGE:
        return packed if width * height <= _SMALL else packed_pixels
    return None if fetch.store and fetch.store.plan.look_up else packed_pixels
