"""Draws equal torchvision's also at sizes that the tests of whole chains can't afford."""

import random

import torch
from torchvision import transforms as v1

from potluck.transforms.shortcuts import draws


def test_crop_boxes_of_small_and_vast_images():
    r, scale, ratio = random.Random(0), (0.08, 1.0), (3 / 4, 4 / 3)
    for seed in range(1500):
        height, width = (r.randint(1, 1 << bits) for bits in [r.choice([4, 9, 14, 20])] * 2)
        image = torch.empty(1).expand(1, height, width)
        torch.default_generator.manual_seed(seed)
        expected = v1.RandomResizedCrop.get_params(image, scale, ratio), torch.rand(1)
        torch.default_generator.manual_seed(seed)
        box = draws.resized_crop_box(height, width, scale, ratio, draws.logarithms(*ratio))
        assert (box, torch.rand(1)) == expected, (seed, height, width)
