"""Known steps with seeded random options, and chains of them."""

import importlib

import torch
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from potluck.transforms.shortcuts.table import RULES, TIMM, V1, V2

MODULES = {V1: v1, V2: v2, TIMM: v1}  # Whose `Compose` a step goes into.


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
        "padding_mode": r.choice(["constant"] * 4 + ["edge", "reflect", "symmetric"]),
    }


def pad(r):
    options = random_crop(r)
    return {"padding": options["padding"] or 0} | {name: options[name] for name in ("fill", "padding_mode")}


def flip(r):
    return {"p": r.choice([0, 1, 0.5, r.random()])}


def color_jitter(r):
    def amount():
        return r.choice([0, r.random(), r.uniform(1, 3), sorted(r.uniform(0, 4) for _ in "ab"), (0, 0)])

    hue = r.choice([0, 0.1, 0.5, sorted(r.uniform(-0.5, 0.5) for _ in "ab"), (-0.5, -0.5), (0, 0.001)])
    return {name: amount() for name in ("brightness", "contrast", "saturation")} | {"hue": hue}


def often(r):
    return {"p": r.choice([1, 1, 0.8, r.random()])}


def warping(r):
    mode = r.choice([InterpolationMode.NEAREST, InterpolationMode.BILINEAR, InterpolationMode.BICUBIC])
    return {"interpolation": mode, "fill": r.choice([None, None, 128, 7.9, (1, 2, 250), [9]])}


def rand_augment(r):
    bins = r.choice([31, 31, r.randint(2, 12)])
    return {"num_ops": r.randint(1, 4), "magnitude": r.randrange(bins), "num_magnitude_bins": bins} | warping(
        r
    )


def random_erasing(r):
    value = r.choice([0, 0.5, 200, "random", (1, 2, 3), [7]])
    ranges = r.choice([{}, {}, {"scale": (0.9, 1)}, {"ratio": (1, 2)}])
    return {"value": value, "inplace": r.random() < 0.5} | often(r) | ranges


def gaussian_blur(r):
    size = r.choice([3, 5, 9, 23, (r.randrange(1, 12, 2), r.randrange(1, 12, 2))])
    return {"kernel_size": size, "sigma": r.choice([(0.1, 2), r.uniform(0.01, 9)])}


def timm_crop(r):
    options = random_resized_crop(r) | {"size": r.choice([side(r), (side(r), side(r))])}
    return options | {"interpolation": r.choice(["bilinear", "bicubic", "random"])}


def timm_resize(r):
    chances = {name: r.choice([0, 0.5, 1]) for name in ("random_scale_prob", "random_aspect_prob")}
    options = {name: value for name, value in timm_crop(r).items() if name in ("size", "interpolation")}
    return options | chances | {"longest": r.choice([0, 1, 0.3]), "random_scale_area": r.random() < 0.5}


def timm_crop_or_pad(r):
    return {name: value for name, value in random_crop(r).items() if name in ("size", "fill", "padding_mode")}


def container(name, module, r):
    """Known steps, at times with a chain, another container or a step without a kernel among them."""
    steps = [pick(VIEW_OPS * 3 + CONTAINERS, module, r) for _ in range(r.randint(1, 3))]
    if r.random() < 0.2:
        steps[:2] = [MODULES[module].Compose(steps[:2])]
    if r.random() < 0.2:
        steps.insert(r.randrange(len(steps)), MODULES[module].RandomRotation(20))
    if name == "RandomApply":
        listed = all(isinstance(step, torch.nn.Module) for step in steps) and r.random() < 0.3
        return {"transforms": torch.nn.ModuleList(steps) if listed else steps} | often(r)
    weighted = name == "RandomChoice" and r.random() < 0.5
    return {"transforms": steps} | ({"p": [r.uniform(0.1, 2) for _ in steps]} if weighted else {})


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
    "Pad": pad,
    "RandomHorizontalFlip": flip,
    "RandomVerticalFlip": flip,
    "ColorJitter": color_jitter,
    **dict.fromkeys(["RandomGrayscale", "RandomInvert", "RandomAutocontrast", "RandomEqualize"], often),
    "Grayscale": lambda r: {"num_output_channels": r.choice([1, 3, 3, 3])},
    "RandomSolarize": lambda r: {"threshold": r.choice([0, 128, 256, r.uniform(-9, 300)])} | often(r),
    "RandomPosterize": lambda r: {"bits": r.randint(1, 8)} | often(r),
    "RandomAdjustSharpness": lambda r: {"sharpness_factor": r.choice([0, 2, r.uniform(0, 3)])} | often(r),
    "GaussianBlur": gaussian_blur,
    "RandAugment": rand_augment,
    "TrivialAugmentWide": lambda r: {"num_magnitude_bins": r.choice([31, 4, 7])} | warping(r),
    "AutoAugment": lambda r: {"policy": r.choice(list(v1.AutoAugmentPolicy))} | warping(r),
    "RandomErasing": random_erasing,
    "RandomResizedCropAndInterpolation": timm_crop,
    "ResizeKeepRatio": timm_resize,
    **dict.fromkeys(["CenterCropOrPad", "RandomCropOrPad"], timm_crop_or_pad),
    "ConvertImageDtype": lambda r: {"dtype": r.choice([torch.float32] * 4 + [torch.uint8, torch.float16])},
    "ToDtype": lambda r: {"dtype": r.choice([torch.float32] * 4 + [torch.int32]), "scale": r.random() < 0.7},
    "Normalize": normalize,
}


def make(rule, module, r):
    if rule.choose:
        options = container(rule.name, module, r)
    else:
        options = OPTIONS[rule.name](r) if rule.examples != [{}] else {}
    if rule.name == "Normalize" and module == V2:  # It takes no tensors.
        options |= {name: [float(value) for value in options[name]] for name in ("mean", "std")}
    return getattr(importlib.import_module(module), rule.name)(**options)


def pick(rules, module, r):
    return make(r.choice([rule for rule in rules if module in rule.modules]), module, r)


VIEW_OPS = [rule for rule in RULES if rule.op]
TENSOR_MAKERS = [rule for rule in RULES if rule.makes_tensor]
LEVELS = [rule for rule in RULES if not (rule.op or rule.choose or rule.erase or rule.makes_tensor)]
CONTAINERS = [rule for rule in RULES if rule.choose]
ERASURES = [rule for rule in RULES if rule.erase]


def random_chain(modules, r):
    kinds = [VIEW_OPS + CONTAINERS] * r.randint(1, 5) + [TENSOR_MAKERS, LEVELS, LEVELS + ERASURES, RULES][
        : r.randint(0, 4)
    ]
    steps = [pick(rules, r.choice(modules), r) for rules in kinds]
    if r.random() < 0.2:
        steps.insert(r.randrange(len(steps)), r.choice([v1.Grayscale(), v2.RandomRotation(20)]))
    if r.random() < 0.2:
        steps[:2] = [MODULES[r.choice(modules)].Compose(steps[:2])]
    return MODULES[r.choice(modules)].Compose(steps)
