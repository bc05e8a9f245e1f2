"""The jobs on which the diagnosis is judged: the recipes, storage, video, speech and planted limits."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image, ImageFilter
from torchvision import datasets, transforms
from torchvision.datasets.folder import pil_loader

from benchmarks import audio
from benchmarks.common import distinct_files
from benchmarks.recipes import RECIPES
from benchmarks.recipes.classification import TRAINING, Loading
from potluck.cli.demo.job import imagenet_recipe
from potluck.cli.demo.photos import find_images

_LARGE, _LARGE_FILES = (2400, 1800), 96
_OPEN_MS = 5
_SPEECH_RATE, _SPEECH_FILES = 16_000, 400


@dataclass(frozen=True)
class Job:
    """A dataset with its loader's arguments, and what advice may change."""

    loading: Loading
    memory: int = 100_000_000
    workers: int = 1
    cpus: int = 2
    step_s: float = 0.0  # It sleeps, as if it waited for a GPU.
    changed: dict[str, Loading] | None = None  # By the kind of remedy that leads to it.


class Soften:
    """A slow step of the user's own, which no kernel takes."""

    def __init__(self, passes: int) -> None:
        self.passes = passes

    def __call__(self, image: Image.Image) -> Image.Image:
        for _ in range(self.passes):
            image = image.filter(ImageFilter.MaxFilter(3))
        return image


def _folder(root: Path | str, passes: int = 0, batch_size: int = 32) -> Loading:
    crop, flip, *rest = imagenet_recipe().transforms
    chain = transforms.Compose([crop, flip, *[Soften(passes)] * bool(passes), *rest])
    return datasets.ImageFolder(root, chain), TRAINING | {"batch_size": batch_size}


def _recipe(name: str, photos: Path, scratch: Path) -> Iterator[Job]:
    with distinct_files(photos, RECIPES[name].files // 5) as files:
        build, changed = functools.partial(RECIPES[name].build, Path(files.folder), scratch), {}
        if name == "timm":
            steps = changed.setdefault("no step", build())[0].transform.transforms
            steps[:] = [step for step in steps if type(step).__name__ != "RandAugment"]
        yield Job(build(), files.decoded_bytes // 10, changed=changed)


def _storage(photos: Path, scratch: Path) -> Iterator[Job]:
    from benchmarks.slow_mount import mounted

    with distinct_files(photos, 320) as files, mounted(files.folder, _OPEN_MS, "serial", "direct") as mount:
        local = {"local": _folder(files.folder, batch_size=8)}
        yield Job(_folder(mount.folder, batch_size=8), files.decoded_bytes // 10, changed=local)


def _video(photos: Path, scratch: Path) -> Iterator[Job]:
    from benchmarks import video

    paths = video.write_videos(find_images(photos), str(scratch), keyframes=30)
    yield Job((torch.utils.data.Subset(video.Clips(paths), range(24)), TRAINING | {"batch_size": 2}))


def _speech(photos: Path, scratch: Path) -> Iterator[Job]:
    import soundfile

    for number in range(_SPEECH_FILES):
        soundfile.write(scratch / f"{number}.wav", torch.rand(2 * _SPEECH_RATE).numpy() - 0.5, _SPEECH_RATE)
    clips = audio.Clips(scratch)
    clips.features = audio.LogMel()
    yield Job((clips, TRAINING | {"batch_size": 16}))


def _large(photos: Path, scratch: Path) -> Iterator[Job]:
    for name, size in (("large", _LARGE), ("halved", (_LARGE[0] // 2, _LARGE[1] // 2))):
        (scratch / name).mkdir()
        for path in find_images(photos)[:4]:
            pil_loader(str(path)).resize(size, Image.LANCZOS).save(scratch / name / path.name, quality=92)
    with (
        distinct_files(scratch / "large", _LARGE_FILES) as large,
        distinct_files(scratch / "halved", _LARGE_FILES) as halved,
    ):
        smaller = {"smaller": _folder(halved.folder, batch_size=4)}
        yield Job(_folder(large.folder, batch_size=4), 20_000_000, changed=smaller)


def _step(photos: Path, scratch: Path) -> Iterator[Job]:
    with distinct_files(photos, 48) as files:
        loading = functools.partial(_folder, files.folder, batch_size=2)
        yield Job(loading(2), cpus=1, changed={"no step": loading(0), "faster step": loading(1)})


def _training(photos: Path, scratch: Path) -> Iterator[Job]:
    with distinct_files(photos, 160) as files:
        yield Job(_folder(files.folder, batch_size=8), 1 << 30, step_s=0.04)


REAL: dict[str, Callable[[Path, Path], Iterator[Job]]] = {
    **{name: functools.partial(_recipe, name) for name in RECIPES},
    "storage": _storage,
    "video": _video,
    "speech": _speech,
}
CASES = REAL | {"large": _large, "step": _step, "training": _training}


@contextlib.contextmanager
def prepared(name: str, photos: Path) -> Iterator[Job]:
    """Write a case's files, which last as long as the context."""
    with (
        tempfile.TemporaryDirectory(prefix="potluck-benchmark-") as scratch,
        contextlib.contextmanager(CASES[name])(photos, Path(scratch)) as job,
    ):
        yield job
