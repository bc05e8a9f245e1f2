"""`weights.transforms()` runs as a `Compose`, unless that could be told from its own code."""

import pickle

import pytest
import torch
from PIL import Image
from torchvision import models
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from tests.support.image_datasets import Files, outcome, rgb, through, write_odd_images
from tests.support.stores import HarshStore


@pytest.fixture
def preset():
    return models.ResNet18_Weights.DEFAULT.transforms(crop_size=24, resize_size=30)


def test_a_folder_with_a_preset_is_sealed(same_through, few_photos, preset, parsed):
    stats = same_through(HarshStore(), ImageFolder(few_photos, preset), 3, epochs=2)
    assert (stats.fused, stats.left_alone, parsed) == (12, {}, [])


@pytest.mark.filterwarnings("ignore:Palette images")
def test_odd_images_and_tensors(same_through, tmp_path, preset):
    def load(path):
        return outcome(preset, Image.open(path)), outcome(preset, v1.functional.to_tensor(rgb(path)))

    assert same_through(HarshStore(), Files(write_odd_images(tmp_path), load)).fused


@pytest.mark.parametrize(
    "change",
    [
        {"crop_size": [40]},
        {"crop_size": [9, 12]},
        {"crop_size": [9.0]},
        {"resize_size": [20, 30]},
        {"resize_size": 20},
        {"mean": torch.tensor([0.1, 0.2, 0.3])},
        {"std": [0, 1, 1]},
        {"antialias": None},
        {"interpolation": v1.InterpolationMode.NEAREST},
        {"interpolation": 3},
        {"interpolation": "cubic"},
        {"forward": v1.functional.to_tensor},
    ],
)
def test_a_changed_preset(same_through, few_photos, preset, change):
    same_through(HarshStore(), dataset := ImageFolder(few_photos, preset))
    vars(preset).update(change)
    same_through(HarshStore(), dataset, errors=None)


def test_hooks_and_patched_steps(same_through, few_paths, preset, monkeypatch):
    monkeypatch.setattr(v1.CenterCrop, "forward", lambda step, image: image.rotate(9))
    same_through(HarshStore(), through(preset, few_paths))
    monkeypatch.undo()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, output: -output):
        same_through(HarshStore(), through(preset, few_paths))


def test_it_still_pickles_and_scripts(same_through, few_paths, preset):
    same_through(HarshStore(), through(preset, few_paths))
    tensor = v1.functional.pil_to_tensor(rgb(few_paths[0]))
    assert torch.jit.script(pickle.loads(pickle.dumps(preset)))(tensor).equal(preset(tensor))
