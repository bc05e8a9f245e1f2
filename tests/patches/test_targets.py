"""Detection and segmentation datasets get torch's batches, and share their decodes."""

import numpy as np
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.support.image_datasets import Annotated
from tests.support.parity import assert_same

COUNT = 8
pytestmark = pytest.mark.parametrize("workers", [0, 2])


@pytest.fixture
def root(tmp_path):
    Annotated.write(tmp_path, COUNT)
    return tmp_path


def ragged(samples):
    return tuple(zip(*samples, strict=True))


def same(dataset, workers, **options):
    stats = assert_same(lambda cls: cls(dataset, 3, shuffle=True, num_workers=workers, **options)).stats()
    assert (stats.decoded, stats.reused) == (2 * COUNT, 2 * COUNT)
    return stats


def test_boxes_and_masks_in_ragged_batches(root, workers):
    steps = [
        v2.RandomResizedCrop(40),
        v2.RandomHorizontalFlip(),
        v2.RandomZoomOut(),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
    ]
    stats = same(Annotated(root, v2.Compose(steps), wrap=True), workers, collate_fn=ragged)
    assert (stats.fused, stats.left_alone) == (2 * 2 * COUNT, {})


def test_an_image_and_its_target_as_one_input(root, workers):
    chain = v2.Compose([v2.RandomCrop(40, padding=3), v2.RandomVerticalFlip(), v2.PILToTensor()])
    stats = same(Annotated(root, lambda *pair: chain(pair), wrap=False), workers)
    assert stats.fused == 2 * 2 * COUNT


def test_a_palette_mask_that_replays_the_images_draws(root, workers):
    moves = v1.Compose([v1.RandomResizedCrop(32), v1.RandomHorizontalFlip()])
    for_image = v1.Compose([moves, v1.ToTensor()])

    def transforms(image, mask):
        state = torch.get_rng_state()
        image = for_image(image)
        torch.set_rng_state(state)
        mask = moves(mask)
        return image, np.array(mask), torch.tensor(mask.getpalette())

    stats = same(Annotated(root, transforms, wrap=False), workers)
    assert (stats.fused, stats.left_alone) == (2 * 2 * COUNT, {})
