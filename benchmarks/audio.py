"""Three jobs on WAV files, through a resample and a mel spectrogram that are marked with `potluck.shared`.

python -m benchmarks.audio FOLDER
"""

import argparse
import math
import multiprocessing
import os
import time
import wave
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import xxhash

import potluck
from benchmarks.common import describe_machine, print_ratio
from potluck.cli.demo.job_group import private_server

JOBS = 3


def read_wave(path):
    with wave.open(os.fspath(path)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")[:: file.getnchannels()]
        return torch.from_numpy(samples / np.float32(32768)), file.getframerate()


def resample(signal, rate, new_rate, zeros=64):
    """Interpolation by a windowed sinc, with one filter for each phase of the output."""
    common = math.gcd(rate, new_rate)
    down, up = rate // common, new_rate // common
    cutoff = 0.95 * min(1, up / down)
    reach = math.ceil(zeros / cutoff)
    offsets = cutoff * (torch.arange(-reach, reach + down) - torch.arange(up)[:, None] * down / up)
    window = torch.cos(offsets.clamp(-zeros, zeros) * math.pi / (2 * zeros)) ** 2
    filters = cutoff * torch.sinc(offsets) * window
    frames = torch.nn.functional.pad(signal, (reach, reach + down)).unfold(0, filters.shape[1], down)
    return (frames @ filters.T).flatten()[: len(signal) * up // down]


def mel_filters(rate, size, bands):
    mels = torch.linspace(0, math.log1p(rate / 2 / 700), bands + 2)
    corners = 700 * torch.expm1(mels)[:, None]
    frequencies = torch.linspace(0, rate / 2, size // 2 + 1)
    rising = (frequencies - corners[:-2]) / (corners[1:-1] - corners[:-2])
    falling = (corners[2:] - frequencies) / (corners[2:] - corners[1:-1])
    return torch.minimum(rising, falling).clamp(min=0)


class LogMel(torch.nn.Module):
    def __init__(self, rate=22050, size=1024, hop=128, bands=80):
        super().__init__()
        self.rate, self.size, self.hop = rate, size, hop
        self.register_buffer("window", torch.hann_window(size))
        self.register_buffer("filters", mel_filters(rate, size, bands))

    def forward(self, path):
        signal = resample(*read_wave(path), self.rate)
        spectrum = torch.stft(signal, self.size, self.hop, window=self.window, return_complex=True)
        return torch.log(self.filters @ spectrum.abs() ** 2 + 1e-6)


class Clips(torch.utils.data.Dataset):
    """The features are shared; the random crop that follows is each job's own."""

    def __init__(self, folder, frames=64):
        self.paths, self.frames = sorted(Path(folder).rglob("*.wav")), frames
        self.features = potluck.shared(LogMel())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        features = torch.nn.functional.pad(self.features(self.paths[index]), (0, self.frames))
        start = int(torch.randint(features.shape[1] - self.frames, ()))
        return features[:, start : start + self.frames], index


def run_job(folder, seed, epochs, environment=None, start=lambda: None):
    """Under Potluck if it is given an environment, and otherwise under torch's loader."""
    os.environ.update(environment or {})
    torch.manual_seed(seed)
    loader_class = potluck.DataLoader if environment else torch.utils.data.DataLoader
    loader = loader_class(Clips(folder), 20, shuffle=True, num_workers=2, multiprocessing_context="fork")
    start()
    began, digest = time.monotonic(), xxhash.xxh3_128()
    for _ in range(epochs):
        for features, _ in loader:
            digest.update(features.numpy())
    result = {
        "began": began,
        "ended": time.monotonic(),
        "digest": digest.hexdigest(),
        "files": len(loader.dataset),
    }
    if environment:
        result |= {name: getattr(loader.stats(), name) for name in ("computed", "rechecked", "reused")}
    return result


def run_jobs(jobs, barrier, folder, epochs, environment=None):
    futures = [jobs.submit(run_job, folder, seed, epochs, environment, barrier.wait) for seed in range(JOBS)]
    results = [future.result() for future in futures]
    seconds = max(job["ended"] for job in results) - min(job["began"] for job in results)
    return results, epochs * sum(job["files"] for job in results) / seconds


def measure(jobs, barrier, folder, epochs, repeats):
    rates, counts = [], []
    for _ in range(repeats):
        theirs, their_rate = run_jobs(jobs, barrier, folder, epochs)
        with private_server() as environment:
            ours, our_rate = run_jobs(jobs, barrier, folder, epochs, environment)
        assert [job["digest"] for job in ours] == [job["digest"] for job in theirs], "the batches differ"
        rates.append((their_rate, our_rate))
        counts.append([sum(job[name] / job["files"] for job in ours) for name in ("computed", "rechecked")])
    print_ratio(f"{JOBS} jobs, {epochs} epoch(s) of {ours[0]['files']} files", rates, None)
    computed, rechecked = map(max, zip(*counts, strict=True))
    print(f"  at worst, each file was computed {computed:.3f} times (target 1.1), rechecked {rechecked:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a folder of 16-bit WAV files, which is only read")
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(describe_machine())
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(JOBS, context) as jobs:
        barrier = manager.Barrier(JOBS)
        run_jobs(jobs, barrier, options.folder, 1)  # Fills the page cache.
        for epochs in options.epochs:
            measure(jobs, barrier, options.folder, epochs, options.repeats)


if __name__ == "__main__":
    main()
