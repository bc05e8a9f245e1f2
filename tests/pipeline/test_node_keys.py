"""A node is not taken once the code behind its steps has changed."""

import io

import pytest
from PIL import Image, ImageEnhance
from torchvision import transforms as v1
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


def test_a_step_that_warns_does_so_each_time():
    chain, store = v1.Compose([v1.Resize(20, antialias=False)]), HarshStore(last_node)
    content = encode(picture(0), "JPEG")
    expected = outcome(chain, Image.open(io.BytesIO(content)))
    with fetching(store):
        assert [outcome(chain, Image.open(io.BytesIO(content))) for _ in range(3)] == [expected] * 3
