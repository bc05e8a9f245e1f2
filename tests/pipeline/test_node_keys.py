"""A node is not taken once the code or the settings behind its steps have changed."""

import contextlib
import io

import pytest
import torch
from PIL import Image, ImageEnhance
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.support.files import picture
from tests.support.image_datasets import Files, encode, outcome, through
from tests.support.stores import HarshStore, fetching, last_node


def rotated(image, *_, **__):
    return image.rotate(9)


@pytest.mark.parametrize(
    ("step", "owner", "name", "replacement"),
    [
        (v1.Pad(1), v1.Pad, "forward", lambda self, image: rotated(image)),
        (v1.Pad(1), v1.functional, "pad", rotated),
        (v1.RandomSolarize(9, 1), v1.functional.F_pil.ImageOps, "solarize", rotated),
        (v1.Grayscale(), Image.Image, "convert", rotated),
        (v2.RandAugment(), v2.RandAugment, "_AUGMENTATION_SPACE", {"Invert": (lambda *_: None, False)}),
        (v1.RandAugment(), v1.autoaugment, "_apply_op", rotated),
        (v1.RandomAdjustSharpness(2, 1), ImageEnhance.Sharpness, "enhance", lambda s, _: s.degenerate),
    ],
    ids=["method", "functional", "ImageOps", "Image", "table", "helper", "enhancer"],
)
def test_patched_code_runs_although_the_result_is_pooled(
    same_through, warmed, few_paths, monkeypatch, step, owner, name, replacement
):
    chain = v1.Compose([step])
    store = warmed(dataset := Files(few_paths, lambda path: chain(Image.open(path).copy())))
    monkeypatch.setattr(owner, name, replacement)
    assert same_through(store, dataset).steps_reused == 0


def test_a_hook_runs_although_the_result_is_pooled(same_through, warmed, few_paths):
    step = v2.Pad(1)
    store = warmed(dataset := through(v2.Compose([v2.RandomApply([step], 1)]), few_paths))
    step.register_forward_hook(lambda module, inputs, output: rotated(output))
    assert same_through(store, dataset).steps_reused == 0


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def threads(count):
    return setting(torch.get_num_threads, torch.set_num_threads, count)


@contextlib.contextmanager
def precision_of_convolutions(name):
    conv = torch.backends.mkldnn.conv
    with (
        threads(1),
        setting(lambda: conv.fp32_precision, lambda new: setattr(conv, "fp32_precision", new), name),
    ):
        yield


MIXING = v1.LinearTransformation(torch.full((12, 12), 0.1), torch.zeros(12))
SURROUNDINGS = {
    "default type": (
        [v1.ToTensor()],
        lambda n: setting(
            torch.get_default_dtype, torch.set_default_dtype, [torch.float32, torch.float64][n]
        ),
    ),
    "return type": (
        [v2.ToImage(), lambda image: image + 1],
        lambda n: tv_tensors.set_return_type(["Tensor", "TVTensor"][n]),
    ),
    "autocast": (
        [v1.Resize((2, 2)), v1.ToTensor(), MIXING],
        lambda n: torch.autocast("cpu", enabled=bool(n)),
    ),
    "autocast type": (
        [v1.Resize((2, 2)), v1.ToTensor(), MIXING],
        lambda n: torch.autocast("cpu", [torch.bfloat16, torch.float16][n]),
    ),
    "precision of convolutions": (
        [v1.GaussianBlur(3)],
        lambda n: precision_of_convolutions(["ieee", "bf16"][n]),
    ),
    "inference mode": (
        [v1.ToTensor(), lambda tensor: tensor.mul_(2)],
        lambda n: torch.inference_mode(not n),
    ),
    "threads": (
        [v1.Resize(300), v1.ToTensor(), v1.ColorJitter(contrast=(0.1, 0.2))],
        lambda n: threads(n + 1),
    ),
}


@pytest.mark.parametrize(("steps", "surroundings"), SURROUNDINGS.values(), ids=SURROUNDINGS)
def test_a_result_is_not_taken_in_other_surroundings(same_through, warmed, few_paths, steps, surroundings):
    dataset = through(v1.Compose(steps), few_paths)
    with surroundings(0):
        store = warmed(dataset)
    with surroundings(1):
        assert same_through(store, dataset).steps_reused == 0


def test_a_step_that_warns_does_so_each_time():
    chain, store = v1.Compose([v1.Resize(20, antialias=False)]), HarshStore(last_node)
    content = encode(picture(0), "JPEG")
    expected = outcome(chain, Image.open(io.BytesIO(content)))
    with fetching(store):
        assert [outcome(chain, Image.open(io.BytesIO(content))) for _ in range(3)] == [expected] * 3
