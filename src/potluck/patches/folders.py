"""The patches of `ImageFolder` and `pil_loader`, which offer each file to the fetch's `FolderSource`."""

import functools
from typing import Any

from potluck.context.fetch import Fetch, active_fetch
from potluck.context.originals import is_original
from potluck.patches import stand_ins
from potluck.pipeline.folder_source import FolderSource
from potluck.pipeline.state import PipelineState


def install(module: Any) -> bool:
    original = module.DatasetFolder.__getitem__
    if not (is_original(original) and is_original(module.pil_loader)):
        return False

    @functools.wraps(original)
    def patched(self: Any, index: Any) -> Any:
        if (fetch := active_fetch()) is None or not fetch.layers[PipelineState].is_sealed:
            return original(self, index)
        path, target = self.samples[index]
        fetch.last_file = path if type(path) is str else None
        if (sample := fetch.layers[FolderSource].sample(self, path)) is None:
            return original(self, index)
        return sample, target

    module.DatasetFolder.__getitem__ = patched
    stand_ins.redirect(module, "pil_loader", _load)
    return True


def _load(fetch: Fetch, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    was_offered = fetch.layers[PipelineState].is_sealed
    image = None if was_offered or kwargs or len(args) != 1 else fetch.layers[FolderSource].image(*args)
    return original(*args, **kwargs) if image is None else image
