"""Results don't depend on whether the kernels are there, or right."""

import functools

import pytest
import torch
from PIL import ImageFilter
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from potluck.transforms import kernels
from potluck.transforms.operations import table
from potluck.transforms.shortcuts import draws, known
from tests.support.image_datasets import left_alone, rgb, same_on_files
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


def passed(step):
    return known.identify(step).matches_library


@pytest.mark.parametrize("workers", [0, 2])
def test_the_check_leaves_the_jobs_generators_alone(run_unchecked, workers):
    stats = run_unchecked(workers)
    assert (stats.fused, stats.left_alone) == (48, {})


@pytest.mark.parametrize("workers", [0, 2])
def test_a_kernel_with_one_wrong_bit_is_not_used(run_unchecked, monkeypatch, workers):
    render = kernels._native.render

    def slightly_wrong(*arguments):
        render(*arguments)
        memoryview(arguments[8]).cast("B")[0] ^= 1

    monkeypatch.setattr(kernels._native, "render", slightly_wrong)
    monkeypatch.setattr(kernels, "_pass_order", functools.cache(kernels._pass_order.__wrapped__))
    stats = run_unchecked(workers)
    assert (stats.reused, left_alone(stats, "ToTensor: Potluck's resize kernel gives different")) == (24, 48)


def test_an_operation_whose_kernel_differs_is_left_to_pillow(image_folder, monkeypatch):
    monkeypatch.setattr(table.GAUSSIAN_BLUR, "kernel", table.BOX_BLUR.kernel)
    monkeypatch.delitem(vars(table.GAUSSIAN_BLUR), "matches_pillow", raising=False)
    paths = sorted(image_folder.glob("class0/*"))
    try:
        stats = same_on_files(paths, lambda path: rgb(path).filter(ImageFilter.GaussianBlur(2)), epochs=1)
    finally:
        del table.GAUSSIAN_BLUR.matches_pillow
    assert left_alone(stats, "Pillow's GaussianBlur") == len(paths)


def test_a_step_that_draws_differently_is_not_used_and_the_others_are(run_unchecked, monkeypatch):
    happens = draws.happens
    monkeypatch.setattr(draws, "happens", lambda probability: (happens(probability), torch.rand(1))[0])
    assert run_unchecked(0).fused == 48
    assert [passed(v1.RandomHorizontalFlip()), passed(v1.RandomResizedCrop(9))] == [False, True]


def test_a_check_that_raises_does_not_reach_the_job(run_unchecked, monkeypatch):
    monkeypatch.setattr(draws, "resized_crop_box", None)
    assert (run_unchecked(0).fused, passed(v1.RandomResizedCrop(9))) == (48, False)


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
            print(stats.fused, stats.reused, left_alone(stats, "ToTensor: Potluck's C extension did not"))
    """
    output, _ = run_script(script, image_folder)
    assert output.splitlines() == ["0 24 48", "0 48 48"]
