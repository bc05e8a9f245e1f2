"""Known steps with seeded random options, and chains of them."""

import torch
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from potluck.steps.known import ROWS, V1, V2

MODULES = {V1: v1, V2: v2}


def side(r):
    return r.choice([r.randint(1, 4), r.randint(5, 40), r.randint(5, 40), r.randint(41, 90)])


def size(r):
    return r.choice([side(r), (side(r), side(r)), [side(r)]])


def filtering(r):
    return {"interpolation": r.choice([InterpolationMode.BILINEAR, InterpolationMode.BICUBIC, 2, 3])}


def resize(r):
    short = side(r)
    return r.choice([{"size": size(r)}, {"size": short, "max_size": short + side(r)}]) | filtering(r)


def random_resized_crop(r):
    scale, ratio = (sorted(r.uniform(low, high) for _ in "ab") for low, high in [(0, 1.5), (0.1, 4)])
    ranges = r.choice([{}, {"scale": scale, "ratio": ratio}, {"scale": (1, 1), "ratio": (1, 2)}])
    return {"size": size(r)} | ranges | filtering(r)


def random_crop(r):
    sides = [r.randint(0, 9) for _ in range(4)]
    return {
        "size": size(r),
        "padding": r.choice([None, None, 0, sides[0], sides[:1], sides[:2], tuple(sides)]),
        "pad_if_needed": r.random() < 0.7,
        "fill": r.choice([0, 200, 7.9, (1, 2, 250), [9]]),
    }


def flip(r):
    return {"p": r.choice([0, 1, 0.5, r.random()])}


def color_jitter(r):
    def amount():
        return r.choice([0, r.random(), r.uniform(1, 3), sorted(r.uniform(0, 4) for _ in "ab"), (0, 0)])

    return {name: amount() for name in ("brightness", "contrast", "saturation")}


def normalize(r):
    count = r.choice([1, 1, 3])
    mean, std = ([r.uniform(0.01, 2) for _ in range(count)] for _ in "ab")
    kind = r.choice([list, tuple, torch.tensor])
    return {"mean": kind(mean), "std": kind(std), "inplace": r.random() < 0.5}


OPTIONS = {
    "RandomResizedCrop": random_resized_crop,
    "Resize": resize,
    "CenterCrop": lambda r: {"size": size(r)},
    "RandomCrop": random_crop,
    "RandomHorizontalFlip": flip,
    "RandomVerticalFlip": flip,
    "ColorJitter": color_jitter,
    "ConvertImageDtype": lambda r: {"dtype": r.choice([torch.float32] * 4 + [torch.uint8, torch.float16])},
    "ToDtype": lambda r: {"dtype": r.choice([torch.float32] * 4 + [torch.int32]), "scale": r.random() < 0.7},
    "Normalize": normalize,
}


def make(row, module, r):
    options = OPTIONS[row.name](r) if row.examples != [{}] else {}
    if row.name == "Normalize" and module == V2:  # It takes no tensors.
        options |= {name: [float(value) for value in options[name]] for name in ("mean", "std")}
    return getattr(MODULES[module], row.name)(**options)


def pick(rows, module, r):
    return make(r.choice([row for row in rows if module in row.modules]), module, r)


MOVES = [row for row in ROWS if row.move]
TENSOR_MAKERS = [row for row in ROWS if row.makes_tensor]
LEVELS = [row for row in ROWS if not (row.move or row.makes_tensor)]


def random_chain(modules, r):
    kinds = [MOVES] * r.randint(1, 5) + [TENSOR_MAKERS, LEVELS, LEVELS, ROWS][: r.randint(0, 4)]
    steps = [pick(rows, r.choice(modules), r) for rows in kinds]
    if r.random() < 0.2:
        steps.insert(r.randrange(len(steps)), r.choice([v1.Grayscale(), v2.RandomRotation(20)]))
    if r.random() < 0.2:
        steps[:2] = [MODULES[r.choice(modules)].Compose(steps[:2])]
    return MODULES[r.choice(modules)].Compose(steps)
