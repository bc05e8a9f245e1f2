"""A chain's cacheable prefix: its first steps, for as long as a key can name their results (the nodes).

A node's key is made of the file's key and the tokens of all the steps up to it. From the first random step
on, it also holds the state of torch's generator before the chain, which decides every draw. Such a node's
value carries the state after it. So a job that takes the value is left exactly as if it had made the draws,
and no step needs code of its own to be shared.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import xxhash
from PIL import Image

from potluck.context.profiler import PrefixStep
from potluck.pipeline.step_keys import Tokens
from potluck.protocol.chains import LONGEST_CHAIN
from potluck.transforms.engine.chain import Examined, name_of
from potluck.transforms.engine.pending import StepSpec
from potluck.transforms.views.view import View

_ALWAYS_READ = frozenset(
    {"CenterCrop", "FiveCrop", "Grayscale", "Pad", "RandomResizedCrop", "TenCrop"}
    | {"PILToTensor", "ToImage", "ToTensor"}
)


class CachePoint(NamedTuple):
    """A step of the cacheable prefix, after which the result can be pooled."""

    examined: Examined
    node: bytes
    digest: bytes  # Of the steps up to and including this one.
    draws: bool  # Whether this step is random.
    random: bool  # Whether it or an earlier one is.


class CacheablePrefix(NamedTuple):
    """The first steps of a chain, whose results are nodes."""

    points: list[CachePoint]
    obstacle: str | None  # Why the next step, if there is one, is no node.

    def for_profiler(self) -> list[PrefixStep]:
        return [
            PrefixStep(node, name_of(step), spec, draws, converts_only=False)
            if isinstance(spec, str)
            else PrefixStep(node, name_of(step), None, draws, converts_only=spec.op is None)
            for (step, spec), node, _, draws, _ in self.points
        ]

    def surely_reads(self, image: Image.Image) -> bool:
        """Return whether the first step loads the image. If not, a later one could still `draft` it."""
        if not self.points:
            return False
        step, verdict = self.points[0].examined
        if type(step).__name__ == "Resize" and isinstance(verdict, StepSpec) and verdict.op:
            verdict.op(view := View(image, lambda _: None))
            return (view.width, view.height) != image.size
        return type(step).__name__ in _ALWAYS_READ


def trace(steps: Iterable[Examined], tokens: Tokens) -> tuple[CacheablePrefix, Iterator[Examined]]:
    """Split a chain into its cacheable prefix and the steps after it."""
    rest = iter(steps)
    if (digest := tokens.settings_digest) is None:
        return CacheablePrefix([], "functions of torchvision or Pillow have been patched"), rest
    points: list[CachePoint] = []
    for examined in rest:
        token = tokens.of(examined) if len(points) < LONGEST_CHAIN - 1 else "the chain is too long"
        if isinstance(token, str):
            return CacheablePrefix(points, token), itertools.chain([examined], rest)
        digest = xxhash.xxh3_128_digest(digest + token.digest)
        random = token.random or any(point.draws for point in points)
        points.append(CachePoint(examined, digest[:8], digest, token.random, random))
    return CacheablePrefix(points, None), rest
