"""The patch of `ImageFolder`, which offers each sample of a sealed dataset to a `FolderSource`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from potluck.context.fetch import Fetch, active_fetch
from potluck.context.originals import is_original
from potluck.pipeline.folder_source import FolderSource
from potluck.transforms.engine.pending import StepSpec


def install(cls: Any) -> bool:
    original = cls.__getitem__
    if not is_original(original):
        return False

    @functools.wraps(original)
    def patched(self: Any, index: Any) -> Any:
        if (fetch := active_fetch()) is None or not fetch.skips_headers:
            return original(self, index)
        if (shortcut := fetch.shortcuts.get(id(self))) is None:
            shortcut = fetch.shortcuts[id(self)] = _shortcut_for(self, fetch)
        path, target = self.samples[index]
        fetch.last_file = path if type(path) is str else None
        return original(self, index) if (sample := shortcut(path)) is None else (sample, target)

    cls.__getitem__ = patched
    return True


def _shortcut_for(folder: Any, fetch: Fetch) -> Callable[[Any], Any]:
    module = sys.modules["torchvision.datasets.folder"]
    by_pillow = folder.loader is module.pil_loader or (
        folder.loader is module.default_loader and sys.modules["torchvision"].get_image_backend() == "PIL"
    )
    steps = chain.known if (chain := fetch.sealed_chains.get(id(folder.transform))) else []
    # A shortcut always uses the kernel, which only a step that passed its check shows to be there and right.
    trusted = any(isinstance(verdict, StepSpec) for _, verdict in steps)
    if not (by_pillow and trusted and fetch.store):
        return lambda _: None
    return FolderSource(steps, fetch, fetch.store).make
