"""A loader that the user's code has built: describing it, and judging whether it is for training."""

import contextlib
import inspect
import linecache
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType
from typing import Any, cast

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from potluck.cli.scripts import script
from potluck.tuning.trials.copies import wrapped_names

_TRAINING = re.compile(r"(?<![a-zA-Z])(train(?!er)|fit\b)|Train(?!er)")
_EVALUATION = re.compile(r"(?<![a-zA-Z])(val(?!ue)|eval|test|predict|sanity)|Val(?!ue)|Eval|Test")
_MOST_CALLERS = 2


@dataclass
class FoundLoader:
    """A loader, where it was built, and what the names in that code and in its reader's say of its use."""

    loader: DataLoader[Any]
    origin: str
    built_for: int = 0  # 1 for training, -1 for evaluation, and 0 if the names don't say.
    read_for: int = 0

    @classmethod
    def built_here(cls, loader: DataLoader[Any]) -> "FoundLoader":
        frames = [frame for frame in script_frames() if not isinstance(being_built(frame), DataLoader)]
        return cls(loader, _origin(frames), _purpose(_names_in(frames)))

    def note_read(self, frames: list[FrameType]) -> None:
        self.read_for = _purpose(_names_in(frames))

    @property
    def shuffles(self) -> bool:
        batches = self.loader.batch_sampler
        sampler = batches.sampler if type(batches) is BatchSampler else self.loader.sampler
        random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        return random or getattr(sampler, "shuffle", False) is True

    @property
    def training_score(self) -> int:
        """The signs that it is for training, less twice those that it is for evaluation."""
        signs = (self.shuffles, self.built_for, self.read_for, _purpose([self._part()]))
        return sum(sign if sign > 0 else 2 * sign for sign in signs)

    def rank(self) -> tuple[bool, int, bool, int]:
        """Return a key that is largest for the loader that is best to tune."""
        return not wrapped_names(self.loader), self.training_score, self.shuffles, self._length() or 0

    def heading(self, number: int) -> str:
        loader, dataset = self.loader, type(self.loader.dataset).__name__
        dataset += f" ({part})" if (part := self._part()) else ""
        dataset += "" if (length := self._length()) is None else f" of {length:,}"
        settings = f"batch_size={loader.batch_size}, num_workers={loader.num_workers}"
        return f"Loader {number} ({self.origin}): {dataset}, {'shuffled, ' * self.shuffles}{settings}"

    def _length(self) -> int | None:
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(cast(Sized, self.loader.dataset))
        return None

    def _part(self) -> str:
        """Return the dataset's split or folder, by the attributes that torchvision's have."""
        attributes = getattr(self.loader.dataset, "__dict__", {})
        if isinstance(train := attributes.get("train"), bool):
            return "train" if train else "test"
        names = (attributes.get(name) for name in ("split", "image_set", "root"))
        found = next((name for name in names if isinstance(name, str | os.PathLike)), "")
        return os.path.basename(os.fsdecode(found).rstrip("/"))


def script_frames() -> list[FrameType]:
    """Return the frames of the script that is running, the innermost first, without this package's."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inside = takewhile(lambda frame: frame.f_globals is not vars(script), frames)
    return [frame for frame in inside if frame.f_globals.get("__package__") != __package__]


def being_built(frame: FrameType) -> object:
    return frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None


def _origin(frames: list[FrameType]) -> str:
    """Name any library's function, and two calls of the user's, as one function may build all loaders."""
    users = [frame for frame in frames if script.is_users(frame.f_code.co_filename)]
    libraries = (frame.f_code.co_name for frame in takewhile(lambda frame: frame not in users, frames))
    places = [name for name in libraries if name != "wrapper"][:1]
    for frame in users[:_MOST_CALLERS]:
        file, function = os.path.basename(frame.f_code.co_filename), frame.f_code.co_name
        places.append(f"{file}, line {frame.f_lineno}" + ("" if "<" in function else f", in {function}"))
    return ", from ".join(places) or "a library"


def _names_in(frames: list[FrameType]) -> Iterator[str]:
    for frame in frames:
        if script.is_users(file := frame.f_code.co_filename):
            yield linecache.getline(file, frame.f_lineno).partition("#")[0]
        yield frame.f_code.co_name


def _purpose(texts: Iterable[str]) -> int:
    """Return 1 for training or -1 for evaluation, by the first text that names only one of them."""
    purposes = (bool(_TRAINING.search(text)) - bool(_EVALUATION.search(text)) for text in texts)
    return next(filter(None, purposes), 0)
