"""The table of the steps that have shortcuts. To add one, write its function and give it a rule here."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from potluck.transforms.lookup_table import dtype_parameters, normalize_parameters
from potluck.transforms.shortcuts import augment_policies as policies
from potluck.transforms.shortcuts import blur, colour, containers, erasing, geometry

V1, V2, TIMM = "torchvision.transforms", "torchvision.transforms.v2", "timm.data.transforms"

Arguments = dict[str, Any]


@dataclass(frozen=True)
class StepRule:
    """How one class of step is run: by its `op`, `choose` or `erase`, or else through a lookup table."""

    name: str
    modules: tuple[str, ...] = (V1, V2)
    examples: list[Arguments] = field(default_factory=lambda: [{}])  # Checked against the library before use.
    op: Callable[[Any], geometry.ViewOp | str] | None = None
    # All that a pointwise step's result depends on, or None if that isn't plain data.
    parameters: Callable[[Any], Hashable | None] = lambda step: ()
    makes_tensor: bool = False
    is_geometric: bool = False  # Whether `op` only pads, crops, resizes or flips.
    on_tensors: bool = False  # Whether v2's step also has a kernel for a uint8 tensor.
    may_refuse: bool = False  # Whether it may turn such a tensor down.
    choose: Callable[[Any], containers.Choice | str] | None = None
    erase: Callable[[Any], erasing.Erasure | str] | None = None
    # Operations that a few draws might miss, each with the library's code for it. They are checked as well.
    checks: Callable[[Any], Iterable[policies.OpCheck]] | None = None


_FLIPS: list[Arguments] = [{"p": 0.0}, {"p": 0.5}, {"p": 1.0}]
_SOMETIMES: list[Arguments] = [{"p": 0.5}, {"p": 1.0}]
_FILLS: list[Arguments] = [{"fill": None}, {"fill": [9, 80, 200]}] * 2
_FLOAT: Arguments = {"dtype": torch.float32}

RULES = [
    StepRule(
        "RandomResizedCrop",
        examples=[
            {"size": 16},
            {"size": (40, 9), "interpolation": 3, "scale": (0.9, 1.1)},
            {"size": 8, "scale": (2, 3), "ratio": (0.5, 0.7)},
        ],
        op=geometry.random_resized_crop,
        is_geometric=True,
        on_tensors=True,
    ),
    StepRule(
        "Resize",
        examples=[{"size": 17}, {"size": 20, "max_size": 23}, {"size": (9, 50), "interpolation": 3}],
        op=geometry.resize,
        is_geometric=True,
        on_tensors=True,
        may_refuse=True,
    ),
    StepRule(
        "CenterCrop",
        examples=[{"size": 18}, {"size": (20, 7)}, {"size": 32}],
        op=geometry.center_crop,
        is_geometric=True,
        on_tensors=True,
        may_refuse=True,
    ),
    StepRule(
        "RandomCrop",
        examples=[
            {"size": 18},
            {"size": (29, 7)},
            {"size": 38, "padding": (1, 2, 3, 4), "pad_if_needed": True, "fill": (9, 8, 7)},
            {"size": 33, "padding": (1, 2, 3, 4), "padding_mode": "reflect"},
        ],
        op=geometry.random_crop,
        is_geometric=True,
        on_tensors=True,
        may_refuse=True,
    ),
    StepRule(
        "Pad",
        examples=[
            {"padding": (1, 2, 3, 4), "fill": (9, 8, 7)},
            {"padding": (1, 2), "padding_mode": "symmetric"},
        ],
        op=geometry.pad,
        is_geometric=True,
    ),
    StepRule(
        "RandomHorizontalFlip",
        examples=_FLIPS,
        op=geometry.horizontal_flip,
        is_geometric=True,
        on_tensors=True,
    ),
    StepRule(
        "RandomVerticalFlip", examples=_FLIPS, op=geometry.vertical_flip, is_geometric=True, on_tensors=True
    ),
    StepRule(
        "ColorJitter",
        examples=[
            {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4},
            {"brightness": (1.1, 1.9), "contrast": (0.1, 0.9)},
            {"contrast": (1.1, 1.9), "saturation": (1.5, 3)},
            {"saturation": (0.1, 0.9)},
            {"hue": (0.1, 0.5)},
            {"hue": (-0.5, -0.1)},
            {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1},
        ],
        op=colour.color_jitter,
        on_tensors=True,
    ),
    StepRule("Grayscale", examples=[{"num_output_channels": 3}], op=colour.grayscale),
    StepRule("RandomGrayscale", examples=_SOMETIMES, op=colour.random_grayscale, on_tensors=True),
    StepRule(
        "RandomSolarize",
        examples=[{"threshold": 128}, {"threshold": 77.5, "p": 1.0}],
        op=colour.random_solarize,
        on_tensors=True,
    ),
    StepRule(
        "RandomPosterize",
        examples=[{"bits": 2}, {"bits": 5, "p": 1.0}],
        op=colour.random_posterize,
        on_tensors=True,
    ),
    StepRule("RandomInvert", examples=_SOMETIMES, op=colour.random_invert, on_tensors=True),
    StepRule("RandomAutocontrast", examples=_SOMETIMES, op=colour.random_autocontrast),
    StepRule("RandomEqualize", examples=_SOMETIMES, op=colour.random_equalize),
    StepRule(
        "RandomAdjustSharpness",
        examples=[{"sharpness_factor": 0.3}, {"sharpness_factor": 1.7, "p": 1.0}],
        op=colour.random_adjust_sharpness,
    ),
    StepRule(
        "GaussianBlur",
        examples=[{"kernel_size": 23}, {"kernel_size": (3, 7), "sigma": 1.2}],
        op=blur.gaussian_blur,
    ),
    StepRule("RandAugment", examples=_FILLS, op=policies.rand_augment, checks=policies.op_checks),
    StepRule("TrivialAugmentWide", examples=_FILLS, op=policies.trivial_augment, checks=policies.op_checks),
    StepRule("AutoAugment", examples=_FILLS, op=policies.auto_augment, checks=policies.op_checks),
    StepRule("RandomApply", examples=[{"p": 0.5}], choose=containers.random_apply),
    StepRule("RandomChoice", examples=[{}, {"p": [0.2, 0.3, 1.5]}], choose=containers.random_choice),
    StepRule("RandomOrder", choose=containers.random_order),
    StepRule("RandomErasing", examples=[{"p": 1.0}, {"value": "random"}], erase=erasing.random_erasing),
    StepRule("MaybeToTensor", (TIMM,), makes_tensor=True),
    StepRule("MaybePILToTensor", (TIMM,), makes_tensor=True),
    StepRule("ToTensor", makes_tensor=True),
    StepRule("PILToTensor", makes_tensor=True),
    StepRule("ToImage", (V2,), makes_tensor=True),
    StepRule("ToPureTensor", (V2,)),
    StepRule("ConvertImageDtype", examples=[_FLOAT], parameters=dtype_parameters),
    StepRule("ToDtype", (V2,), examples=[_FLOAT | {"scale": True}], parameters=dtype_parameters),
    StepRule("Normalize", examples=[{"mean": [0.45], "std": [0.22]}], parameters=normalize_parameters),
]
