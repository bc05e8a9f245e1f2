"""Videos and recordings that FFmpeg writes, and a description of all that a decoder's caller can see."""

import dataclasses
import shutil
import subprocess

import pytest
import torch

from tests.support.image_datasets import outcome


def decoders():
    """Return `torchcodec.decoders`, or skip the test."""
    torchcodec = pytest.importorskip("torchcodec")
    if not (shutil.which("ffmpeg") and torchcodec.ffmpeg_major_version):
        pytest.skip("FFmpeg is not installed")
    return torchcodec.decoders


def ffmpeg(path, source, options=""):
    decoders()
    command = ["ffmpeg", "-v", "error", "-y", "-f", "lavfi", "-i", source, *options.split(), str(path)]
    subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    return path


def write_video(path, options="-c:v libx264 -g 12", size="72x48", rate="30000/1001", seed=0):
    """Forty frames. At a width that 32 doesn't divide, a single frame has gaps between its rows."""
    source = f"testsrc2=size={size}:rate={rate},noise=alls=9:allf=t:all_seed={seed},format=yuv420p"
    return ffmpeg(path, source, f"-frames:v 40 {options}")


def inspected(value):
    """What `describe` leaves out. The value is then overwritten, which no other caller may see."""
    if dataclasses.is_dataclass(value):
        return type(value), [inspected(item) for item in vars(value).values()]
    if not isinstance(value, torch.Tensor):
        return value
    storage, base = value.untyped_storage(), value._base is not None and value._base.shape
    seen = (value.clone(), value.stride(), base, storage.nbytes(), storage.resizable())
    value.fill_(7)
    return seen


def seen(call, *arguments):
    return outcome(lambda: inspected(call(*arguments)))
