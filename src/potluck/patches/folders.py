"""The patch of `ImageFolder`, which offers each sample of a sealed dataset to a `FolderSource`."""

import functools
from typing import Any

from potluck.context.fetch import active_fetch
from potluck.context.originals import is_original
from potluck.pipeline.folder_source import sample_maker_for
from potluck.pipeline.state import PipelineState


def install(module: Any) -> bool:
    original = module.DatasetFolder.__getitem__
    if not is_original(original):
        return False

    @functools.wraps(original)
    def patched(self: Any, index: Any) -> Any:
        if (fetch := active_fetch()) is None or not fetch.skips_headers:
            return original(self, index)
        sources = fetch.layers[PipelineState].folder_sources
        if (make_sample := sources.get(id(self))) is None:
            make_sample = sources[id(self)] = sample_maker_for(self, fetch)
        path, target = self.samples[index]
        fetch.last_file = path if type(path) is str else None
        return original(self, index) if (sample := make_sample(path)) is None else (sample, target)

    module.DatasetFolder.__getitem__ = patched
    return True
