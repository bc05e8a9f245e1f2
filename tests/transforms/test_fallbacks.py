"""Results don't depend on whether the kernels are there, or right."""

import pytest
import torch
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from potluck.transforms import kernels
from potluck.transforms.rules import draws, known
from tests.support.image_datasets import left_alone
from tests.support.parity import assert_same
from tests.support.processes import run_script


@pytest.fixture
def run_unchecked(image_folder, monkeypatch):
    """Runs a chain as a process would that has checked no step yet."""
    steps = [v1.RandomResizedCrop(24), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize([0.5], [0.2])]
    for step in steps:
        monkeypatch.setattr(known.identify(step), "matches_library", None)
    dataset = ImageFolder(image_folder, v1.Compose(steps))
    return lambda workers: assert_same(lambda cls: cls(dataset, 6, num_workers=workers)).stats()


@pytest.mark.parametrize("workers", [0, 2])
def test_the_check_leaves_the_jobs_generators_alone(run_unchecked, workers):
    stats = run_unchecked(workers)
    assert (stats.fused, stats.left_alone) == (48, {})


@pytest.mark.parametrize("workers", [0, 2])
def test_a_kernel_with_one_wrong_bit_is_not_used(run_unchecked, monkeypatch, workers):
    render = kernels.render

    def slightly_wrong(*arguments):
        render(*arguments)
        memoryview(arguments[8]).cast("B")[0] ^= 1

    monkeypatch.setattr(kernels, "render", slightly_wrong)
    stats = run_unchecked(workers)
    assert (stats.fused, stats.reused) == (48, 24)  # Only `Normalize`, whose kernel is another.
    assert left_alone(stats, "RandomResizedCrop: its kernel differs") == 48


def test_a_step_that_draws_differently_is_not_used_and_the_others_are(run_unchecked, monkeypatch):
    happens = draws.happens
    monkeypatch.setattr(draws, "happens", lambda probability: (happens(probability), torch.rand(1))[0])
    stats = run_unchecked(0)
    assert stats.left_alone == {"RandomHorizontalFlip: its kernel differs from torchvision": 48}
    assert stats.fused == 2 * 48


def test_a_check_that_raises_does_not_reach_the_job(run_unchecked, monkeypatch):
    monkeypatch.setattr(draws, "resized_crop_box", None)
    assert run_unchecked(0).left_alone == {"RandomResizedCrop: its kernel differs from torchvision": 48}


@pytest.mark.slow
def test_without_the_c_extension(image_folder):
    script = """
        import sys
        sys.modules["potluck.transforms.kernels._native"] = None
        from torchvision import transforms as v1
        from torchvision.datasets import ImageFolder
        from tests.support.image_datasets import left_alone
        from tests.support.parity import assert_same

        dataset = ImageFolder(sys.argv[1], v1.Compose([v1.RandomResizedCrop(24), v1.ToTensor()]))
        for workers in (0, 2):
            stats = assert_same(lambda cls: cls(dataset, 6, shuffle=True, num_workers=workers)).stats()
            print(stats.fused, stats.reused, left_alone(stats, "C extension did not load"))
    """
    output, _ = run_script(script, image_folder)
    assert output.splitlines() == ["0 24 96", "0 48 96"]
