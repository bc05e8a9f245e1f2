"""`python -m benchmarks.gpu` works, in its version for the CPU."""

import re
import sys

import pytest
import torch

from benchmarks.gpu.job import checksums
from tests.support.files import ROOT
from tests.support.programs import finished


@pytest.mark.slow
def test_the_command_writes_every_figure(tmp_path):
    output, _ = finished(sys.executable, "-m", "benchmarks.gpu", "--output", tmp_path / "gpu.md", cwd=ROOT)
    assert (tmp_path / "gpu.md").read_text(encoding="utf-8") == output
    assert output.startswith("No GPU")
    assert re.search(r"The CUDA tests: \d+ skipped", output)
    compared = re.findall(r"^\| (\d).*\| ([a-z_]+) \|.*×\) \| \d+% \|$", output, re.MULTILINE)
    assert compared == [("2", "plain")] + [(row, way) for row in "213" for way in ("pin_memory", "device")]
    assert "equalled torch's" in output


def test_a_checksum_notices_one_bit_and_a_flip():
    images = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0)).repeat(4, 1, 1, 1)
    images[2].view(torch.int32)[1, 100, 7] ^= 1
    images[3] = images[3].flip(2)
    first, same, *others = checksums(images).tolist()
    assert first == same
    assert first not in others
