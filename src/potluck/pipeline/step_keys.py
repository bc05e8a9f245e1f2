"""Naming a torchvision step by all that its result depends on, so that the result can be shared.

`repr` and pickle both give false matches, so a token is built from the step's attributes, and only from plain
data. Anything else makes the step unknown.
"""

import enum
import sys
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from potluck.cache.values import Unshareable
from potluck.context import settings
from potluck.context.originals import Namespaces, is_hooked, is_original
from potluck.transforms.engine.chain import Examined
from potluck.transforms.rules.known import libraries_intact
from potluck.transforms.rules.table import V1

DETERMINISTIC = frozenset(
    """CenterCrop ClampBoundingBoxes ClampKeyPoints Compose ConvertBoundingBoxFormat ConvertImageDtype
    FiveCrop Grayscale Identity LinearTransformation Normalize PILToTensor Pad RGB Resize SetClampingMode
    TenCrop ToDtype ToImage ToPILImage ToPureTensor ToTensor UniformTemporalSubsample""".split()  # noqa: SIM905
)
# These draw from torch's generator alone. v1's RandomChoice and RandomOrder use Python's, and are left out.
RANDOM = frozenset(
    """AugMix AutoAugment ColorJitter ElasticTransform GaussianBlur GaussianNoise JPEG RandAugment
    RandomAdjustSharpness RandomAffine RandomApply RandomAutocontrast RandomChannelPermutation RandomCrop
    RandomEqualize RandomErasing RandomGrayscale RandomHorizontalFlip RandomInvert RandomPerspective
    RandomPhotometricDistort RandomPosterize RandomResize RandomResizedCrop RandomRotation RandomShortestSize
    RandomSolarize RandomVerticalFlip RandomZoomOut ScaleJitter TrivialAugmentWide""".split()  # noqa: SIM905
)
_RANDOM_IN_V2 = frozenset({"RandomChoice", "RandomOrder"})
# Steps with kernels that make sums when they are given a tensor, or may hold steps that do.
_MAY_SUM = frozenset(
    """AutoAugment ColorJitter GaussianBlur RandAugment RandomAdjustSharpness RandomApply RandomChoice
    RandomOrder TrivialAugmentWide""".split()  # noqa: SIM905
)

_ATOMS = frozenset({type(None), bool, int, float, str, torch.dtype})
_MODULE_STATE = frozenset(vars(torch.nn.Module())) - {"_parameters", "_buffers", "_modules"}
_LARGEST_ARRAY = 4 << 20
_DEEPEST = 12
_TYPE_HOMES = ("torch", "torchvision", "PIL", "numpy")  # The packages whose classes count as plain data.
_IMAGE_CODE = Namespaces(("PIL.Image", "PIL.ImageOps", "PIL.ImageEnhance", "PIL.ImageFilter"), package=V1)


class Token(NamedTuple):
    """The hash of a step's type and parameters, and whether the step draws random numbers."""

    digest: bytes
    random: bool


class Tokens:
    """Makes the tokens of one batch's steps. The libraries' code is taken to stay as it is meanwhile."""

    def __init__(self) -> None:
        self._classes: dict[type, str] = {}
        self._random = False
        self._original = _IMAGE_CODE.intact()

    @property
    def settings_digest(self) -> bytes | None:
        """The hash of what every step's result may depend on, or None if a library has been patched."""
        if not (self._original and libraries_intact()) or settings.has_torch_mode():
            return None
        version = sys.modules["torchvision"].__version__
        return xxhash.xxh3_128_digest(f"{version}{settings.for_steps()}".encode())

    def of(self, examined: Examined) -> Token | str:
        """Return the step's token, or the reason why its results can't be shared."""
        step, verdict = examined
        self._random = False
        # Sums and convolutions round differently with more threads.
        sums = isinstance(verdict, str) or type(step).__name__ in _MAY_SUM
        threads = torch.get_num_threads() if sums else ""
        try:
            return Token(xxhash.xxh3_128_digest(f"{self._step(step, 0)}{threads}".encode()), self._random)
        except Unshareable as reason:
            return str(reason)

    def _step(self, step: object, depth: int) -> str:
        cls = type(step)
        name, ours = cls.__name__, cls.__module__.startswith(V1)
        random = name in RANDOM or (name in _RANDOM_IN_V2 and ".v2." in cls.__module__)
        if not ours or not (random or name in DETERMINISTIC):
            raise Unshareable("it may depend on anything; if it is pure, mark it with potluck.shared")
        if is_hooked(step):
            raise Unshareable("it has hooks")
        if vars(step).get("antialias") is False:
            raise Unshareable("it warns each time that it runs")
        self._random |= random
        if cls not in self._classes:
            self._classes[cls] = self._class(cls)
        fields = (f"{k}={self._data(v, depth + 1)}" for k, v in vars(step).items() if k not in _MODULE_STATE)
        return f"{self._classes[cls]}({','.join(fields)})"

    def _class(self, cls: type) -> str:
        """Hash a step's class with its attributes, since scripts edit `RandAugment`'s table of operations."""
        namespaces = [vars(owner) for owner in cls.__mro__ if owner.__module__.startswith(V1)]
        members = [(k, v) for own in namespaces for k, v in own.items() if k == "__call__" or k[:2] != "__"]
        return xxhash.xxh3_128_hexdigest(f"{cls.__module__}.{cls.__name__}{self._data(members, 0)}".encode())

    def _data(self, value: Any, depth: int) -> str:
        cls = type(value)
        if cls in _ATOMS:
            return repr(value)
        if depth > _DEEPEST:
            raise Unshareable("its parameters are nested too deeply")
        if cls is list or cls is tuple or cls is torch.nn.ModuleList:
            return f"{cls.__name__}[{','.join([self._data(item, depth + 1) for item in value])}]"
        if cls is dict:
            return "dict" + self._data(list(value.items()), depth)
        if cls.__module__.startswith(V1):
            return repr(value) if isinstance(value, enum.Enum) else self._step(value, depth)
        return self._other(getattr(value, "__func__", value) if cls in (staticmethod, classmethod) else value)

    def _other(self, value: Any) -> str:
        if type(value) is FunctionType and is_original(value):
            return f"{value.__module__}.{value.__qualname__}:{value.__code__.co_firstlineno}"
        if isinstance(value, type) and value.__module__.partition(".")[0] in _TYPE_HOMES:
            return repr(value)
        if isinstance(value, enum.IntEnum) or (isinstance(value, np.generic) and value.dtype.kind in "biuf"):
            return f"{type(value).__name__}:{value!r}"
        array = value
        is_tensor = type(value) is torch.Tensor and value.is_cpu
        if is_tensor and not value.requires_grad and value.dtype != torch.bfloat16:
            array = value.numpy(force=True) if value.layout == torch.strided else None
        if type(array) is np.ndarray and array.dtype.kind in "biuf" and array.nbytes <= _LARGEST_ARRAY:
            content = xxhash.xxh3_128_hexdigest(array.tobytes())
            return f"{type(value).__name__}:{array.dtype}{array.shape}{array.strides}{content}"
        raise Unshareable("it has been patched, or its parameters are not plain data")
