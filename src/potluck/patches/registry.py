"""Installing each patch once, after the job has imported its library."""

import functools
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from potluck.machine import forks
from potluck.machine.notices import say_once
from potluck.patches import clips, compose, folders, pillow, tensors, torchcodec_streams, torchvision_images
from potluck.patches.decoders import DECODERS
from potluck.pipeline.chains.presets import PRESETS
from potluck.transforms.shortcuts.table import V1, V2

# The patches that are not yet installed, by the name of the module that each is given.
waiting: dict[str, Callable[[Any], bool]] = {
    "PIL.ImageFile": pillow.install,
    "torchvision.datasets.folder": folders.install,
    f"{V1}.functional": torchvision_images.install,
    V1: functools.partial(compose.install, "__call__"),
    V2: functools.partial(compose.install, "forward"),
    PRESETS: compose.install_preset,
    f"{V1}._functional_tensor": tensors.install_v1,
    f"{V2}.functional._misc": tensors.install_v2,
    f"{V2}.functional._geometry": clips.install,
    "torchcodec.decoders._video_decoder": torchcodec_streams.install_video,
    "torchcodec.decoders._audio_decoder": torchcodec_streams.install_audio,
    **{row.module: row.install for row in DECODERS},
}
# These take tens of milliseconds, to check Pillow's functions and to search all modules for OpenCV's.
SLOW_TO_INSTALL = ("PIL.ImageFile", "cv2")


class _Installer:
    def reset_after_fork(self) -> None:
        self.lock = threading.Lock()
        forks.reset_in_children(self)

    __init__ = reset_after_fork


_installer = _Installer()


def install(names: Iterable[str] = waiting) -> None:
    """Install the patches whose libraries have been imported. This is cheap enough for every fetch."""
    for name in tuple(names):
        module = sys.modules.get(name)
        if module is not None and not getattr(getattr(module, "__spec__", None), "_initializing", False):
            with _installer.lock:
                # A patch declines while someone else's is in its place, which may be only for a while.
                if (patch := waiting.get(name)) and _apply(name, patch, module):
                    del waiting[name]


def _apply(name: str, patch: Callable[[Any], bool], module: Any) -> bool:
    """Return whether the patch needs no more tries: it is installed, or doesn't fit this release."""
    try:
        return patch(module)
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        say_once(name, f"{name} runs its own code, because this release of it has changed ({error!r}).")
        return True
