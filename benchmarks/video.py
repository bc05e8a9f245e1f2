"""Random clips from H.264 videos through TorchCodec, beside torch's loader. It needs FFmpeg.

python -m benchmarks.video PHOTOS
"""

import multiprocessing
import os
import random
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torchcodec.decoders import VideoDecoder
from torchvision.transforms import v2

import potluck
from benchmarks.common import describe_machine, parser, print_ratio
from potluck.cli.demo.job_group import private_server
from potluck.cli.demo.photos import find_images
from potluck.machine.timeouts import timeouts

WIDTH, HEIGHT, FRAMES = 340, 256, 300  # Ten seconds, as Kinetics is usually stored.
CLIP, STRIDE = 16, 4
SAMPLES = 64  # In an epoch.
FITTING = 4  # The videos whose frames fit the pool.
RECIPE = v2.Compose(
    [
        v2.RandomResizedCrop(224, scale=(0.3, 1)),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.45] * 3, [0.225] * 3),
    ]
)


class Clips(torch.utils.data.Dataset[Any]):
    transform: Any = RECIPE

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> Any:
        decoder = VideoDecoder(self.paths[video := index % len(self.paths)])
        start = random.randrange(len(decoder) - (CLIP - 1) * STRIDE)
        frames = torch.arange(CLIP) * STRIDE + start
        return self.transform(decoder.get_frames_at(frames).data), video * FRAMES + frames


class Epoch(NamedTuple):
    rate: float
    digest: str
    frames: set[int]


def write_videos(photos: list[Path], folder: str, keyframes: int) -> list[str]:
    """Pan over a few photos, with some noise. Further videos are copies, each with a key of its own."""
    paths = [f"{folder}/{number}.mp4" for number in range(SAMPLES)]
    pan = f"scale=680:512,loop=-1:1,setpts=N/30/TB,crop={WIDTH}:{HEIGHT}:t*30:t*20,noise=alls=8:allf=t"
    options = f"-r 30 -frames:v {FRAMES} -pix_fmt yuv420p -c:v libx264 -preset veryfast -g {keyframes}"
    for number, path in enumerate(paths):
        if number < FITTING:
            inputs = ["-i", str(photos[number % len(photos)]), "-vf", pan]
            subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *inputs, *options.split(), path], check=True)
        else:
            Path(path).write_bytes(Path(paths[number % FITTING]).read_bytes() + b"\0\0\0\x0cfree%4d" % number)
    os.sync()
    time.sleep(timeouts.file_settle_s)
    return paths


def new_loader(cls: Any, paths: list[str], seed: int) -> Any:
    generator = torch.Generator().manual_seed(seed)
    return cls(Clips(paths), 4, shuffle=True, num_workers=2, persistent_workers=True, generator=generator)


def frames_decoded(loader: Any) -> int:
    """Count the frames that Potluck had decoded, and those of the clips that it left to TorchCodec."""
    left = (stats := loader.stats()).left_alone
    return int(stats.decoded + CLIP * sum(left[reason] for reason in left if "VideoDecoder" in reason))


def run_epoch(loader: Any) -> Epoch:
    digest, frames, began = xxhash.xxh3_128(), set(), time.perf_counter()
    for clips, numbers in loader:
        digest.update(clips.numpy().ravel("K").data)
        frames.update(numbers.flatten().tolist())
    return Epoch(SAMPLES / (time.perf_counter() - began), digest.hexdigest(), frames)


def epochs_in_turn(paths: list[str], pool: int) -> list[tuple[float, float]]:
    """Return torch's rate and Potluck's in each of four epochs, from an empty pool."""
    with private_server(pool) as environment:
        os.environ.update(environment)
        loaders = [new_loader(cls, paths, 0) for cls in (torch.utils.data.DataLoader, potluck.DataLoader)]
        epochs = [[run_epoch(loader) for loader in loaders] for _ in range(4)]
    assert all(theirs.digest == ours.digest for theirs, ours in epochs), "the batches differ"
    return [(theirs.rate, ours.rate) for theirs, ours in epochs]


def compare(case: str, paths: list[str], pool: int, repeats: int, last_target: float) -> None:
    runs = [epochs_in_turn(paths, pool) for _ in range(repeats)]
    for number, rates in enumerate(zip(*runs, strict=True), 1):
        print_ratio(f"{case}, epoch {number}", rates, last_target if number == len(runs[0]) else 0.95)


def fits(paths: list[str], repeats: int) -> None:
    compare("fits", paths[:FITTING], 1 << 30, repeats, 4)


def too_large(paths: list[str], repeats: int) -> None:
    compare("ten times the pool", paths, len(paths) * FRAMES * WIDTH * HEIGHT * 3 // 10, repeats, 0.95)


def run_job(shares: bool, paths: list[str], seed: int) -> tuple[list[Epoch], int]:
    torch.set_num_threads(1)
    loader = new_loader(potluck.DataLoader if shares else torch.utils.data.DataLoader, paths, seed)
    epochs = [run_epoch(loader) for _ in range(2)]
    return epochs, frames_decoded(loader) if shares else 2 * SAMPLES * CLIP


def three_jobs(paths: list[str], repeats: int) -> None:
    """Frames that the codec only passes on its way from a keyframe are counted for neither loader."""
    digests, rates = [], []
    with private_server(1 << 30) as environment:
        os.environ.update(environment)
        for name in ("torch", "Potluck"):
            with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as jobs:
                results = list(jobs.map(run_job, [name == "Potluck"] * 3, [paths[:FITTING]] * 3, range(3)))
            epochs = [epoch for job, _ in results for epoch in job]
            times = sum(decoded for _, decoded in results) / len(set().union(*(one.frames for one in epochs)))
            print(f"three jobs: {name} decodes each frame that is used {times:.2f} times")
            digests.append([epoch.digest for epoch in epochs])
            rates.append(3 * len(epochs) / sum(1 / epoch.rate for epoch in epochs))
    assert digests[0] == digests[1], "the batches differ"
    print_ratio("three jobs, two epochs from an empty pool", [(rates[0], rates[1])], None)


CASES = {"three-jobs": three_jobs, "fits": fits, "too-large": too_large}


def main() -> None:
    arguments = parser(__doc__, list(CASES))
    arguments.add_argument("--keyframes", type=int, default=250, help="their distance, by default x264's")
    arguments.add_argument("--raw", action="store_true", help="return the frames as they are decoded")
    options = arguments.parse_args()
    if options.raw:
        Clips.transform = torch.nn.Identity()
    print(describe_machine())
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="potluck-benchmark-") as folder:
        paths = write_videos(find_images(options.photos), folder, options.keyframes)
        for name in options.cases:
            CASES[name](paths, options.repeats)


if __name__ == "__main__":
    main()
