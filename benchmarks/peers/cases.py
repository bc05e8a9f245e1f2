"""The rows of the comparison, and the loaders that run in each."""

from dataclasses import dataclass, field
from typing import Any

from potluck.machine.cpus import allowed_cpus

Setting = dict[str, Any]


@dataclass(frozen=True)
class Entrant:
    name: str
    library: str  # `with_<library>.py` runs it.
    options: Setting = field(default_factory=dict)  # On top of its stored setting.
    twin: "Entrant | None" = None  # For Potluck: torch's loader, on the same code.

    @property
    def kind(self) -> str:
        """What its setting is stored under."""
        return f"{self.library} {self.options.get('transforms', '')}".strip()

    def but(self, suffix: str, **options: Any) -> "Entrant":
        twin = self.twin and self.twin.but(suffix, **options)
        return Entrant(self.name + suffix, self.library, self.options | options, twin)


@dataclass(frozen=True)
class Case:
    title: str
    data: str  # Which dataset and recipe; see `data.py`.
    entrants: tuple[Entrant, ...]
    over_torch: float | None = None  # The targets.
    over_peers: float | None = None
    settings: str = "first"  # The case on which its loaders' settings are searched.
    jobs: int = 1
    pool: float = 0.1  # As a share of the decoded photos.
    share: str = "exact"
    batch_size: int = 50
    untimed_epochs: int = 0
    epochs: int = 1  # Timed ones, at least.
    seconds: float = 0  # More whole epochs are timed until this has passed.
    latency: bool = False  # The figure is the wait for an epoch's first batch.
    needs_cuda: bool = False

    @property
    def photos(self) -> bool:
        return self.data in ("imagenet", "simclr")


TORCH_V1 = Entrant("torch v1", "torch", {"transforms": "v1"})
TORCH_V2 = Entrant("torch v2", "torch", {"transforms": "v2"})
POTLUCK_V1 = Entrant("Potluck v1", "potluck", TORCH_V1.options, TORCH_V1)
POTLUCK_V2 = Entrant("Potluck v2", "potluck", TORCH_V2.options, TORCH_V2)
TORCH = Entrant("torch", "torch", TORCH_V1.options)
POTLUCK = Entrant("Potluck", "potluck", TORCH_V1.options, TORCH)

BOTH = (TORCH_V1, POTLUCK_V1, TORCH_V2, POTLUCK_V2)
OTHERS = (Entrant("DALI", "dali"), Entrant("SPDL", "spdl"), Entrant("Grain", "grain"))


def _limit(decodes: int, writes: int) -> Entrant:
    return Entrant("the limit", "limit", {"decodes": decodes, "writes": writes})


def _pair(suffix: str = "", **options: Any) -> tuple[Entrant, ...]:
    return TORCH.but(suffix, **options), POTLUCK.but(suffix, **options)


def _later(title: str, entrants: tuple[Entrant, ...], **more: Any) -> Case:
    return Case(title, "imagenet", entrants, pool=1.25, untimed_epochs=1, seconds=2, **more)


def _in_memory(title: str, data: str, entrants: tuple[Entrant, ...], target: float) -> Case:
    return Case(title, data, entrants, target, settings="cifar", batch_size=128, seconds=2)


CASES = {
    "first": Case(
        "One job, first epoch, ImageNet recipe, a pool of a tenth",
        "imagenet",
        (*BOTH, *OTHERS, _limit(1, 1)),
        over_torch=2.5,
        over_peers=1.3,
    ),
    "later": _later("One job, later epochs, the data fits the pool", (*BOTH, _limit(0, 1)), over_torch=8),
    "three": Case(
        'Three jobs, first epoch, "order", a pool of a tenth',
        "imagenet",
        (*BOTH, *OTHERS, _limit(1, 3)),
        over_torch=5,
        over_peers=2.5,
        settings="three",
        jobs=3,
        share="order",
    ),
    "simclr": Case("One job, first epoch, SimCLR's colour recipe", "simclr", BOTH, 3, settings="simclr"),
    "cifar": _in_memory("32×32 images in memory, torchvision's CIFAR10", "cifar", BOTH, 3),
    "own": _in_memory("32×32 images in memory, the user's own class", "own", BOTH, 3),
    "tensors0": _in_memory("A TensorDataset, no workers", "tensors", _pair(workers=0), 1),
    "tensors2": _in_memory("A TensorDataset, 2 workers", "tensors", _pair(workers=2), 1),
    "start": Case(
        "The wait for an epoch's first batch, a pool of a tenth",
        "imagenet",
        _pair(persistent=False, workers=len(allowed_cpus()))
        + _pair(", persistent", workers=len(allowed_cpus())),
        epochs=3,
        latency=True,
    ),
    "pinned": _later("Later epochs to the GPU, pin_memory=True", _pair(gpu="pin_memory"), needs_cuda=True),
    "device": _later("Later epochs to the GPU, device=", _pair(gpu="device"), needs_cuda=True),
}
