"""The rows of the comparison, and the loaders that run in each."""

from dataclasses import dataclass, field, replace
from typing import Any

from potluck.machine.cpus import allowed_cpus

Setting = dict[str, Any]


@dataclass(frozen=True)
class Entrant:
    name: str
    library: str  # `with_<library>.py` runs it.
    options: Setting = field(default_factory=dict)  # On top of its stored setting.
    twin: "Entrant | None" = None  # For Potluck: torch's loader, on the same code.
    # For Potluck: the pool as a share of the decoded photos, or None for the default size; and so on.
    pool: float | None = 0.1
    share: str = "exact"
    untimed_epochs: int = 0
    targets: dict[str, float] = field(default_factory=dict)  # Over "torch", "peers" or another entrant.

    @property
    def kind(self) -> str:
        """What its setting is stored under."""
        return f"{self.library} {self.options.get('transforms', '')}".strip()

    def but(self, suffix: str, **options: Any) -> "Entrant":
        twin = self.twin and self.twin.but(suffix, **options)
        return replace(self, name=self.name + suffix, options=self.options | options, twin=twin)


@dataclass(frozen=True)
class Case:
    title: str
    data: str  # Which dataset and recipe; see `data.py`.
    entrants: tuple[Entrant, ...]
    settings: str = "one"  # The case on which its loaders' settings are searched.
    jobs: int = 1
    batch_size: int = 50
    epochs: int = 1  # Timed ones, at least.
    seconds: float = 0  # More whole epochs are timed until this has passed.
    latency: bool = False  # The figure is the wait for an epoch's first batch.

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


def _pair(suffix: str = "", **options: Any) -> tuple[Entrant, ...]:
    return TORCH.but(suffix, **options), POTLUCK.but(suffix, **options)


def _in_memory(title: str, data: str, entrants: tuple[Entrant, ...]) -> Case:
    return Case(title, data, entrants, settings="cifar", batch_size=128, seconds=2)


def _one_job(potluck: Entrant) -> tuple[Entrant, ...]:
    """Only Potluck's later epochs differ from its first, so the others run one."""

    def later(name: str, pool: float, **targets: float) -> Entrant:
        return replace(potluck, name=f"{potluck.name}, {name}", pool=pool, untimed_epochs=2, targets=targets)

    assert potluck.twin
    first = replace(potluck, name=f"{potluck.name}, first epoch", pool=None, targets={"torch": 3.5})
    return potluck.twin, first, later("a tenth", 0.1, torch=7, peers=4), later("pooled", 1.25, torch=24)


def _sharing(share: str, over_none: float | None = None, **targets: float) -> Entrant:
    targets |= {'Potluck, "none"': over_none} if over_none else {}
    return replace(POTLUCK_V1, name=f'Potluck, "{share}"', share=share, targets=targets)


_SHARING = (
    _sharing("none"),
    _sharing("exact", 1),
    _sharing("order", 1.4, torch=8),
    _sharing("all", 2, torch=11),
)

CASES = {
    "one": Case(
        "One job, the ImageNet recipe", "imagenet", (*_one_job(POTLUCK_V1), *_one_job(POTLUCK_V2), *OTHERS)
    ),
    "three": Case(
        "Three jobs, first epoch, a pool of a tenth",
        "imagenet",
        (TORCH_V1, *_SHARING),
        "three",
        jobs=3,
    ),
    "simclr": Case("One job, first epoch, SimCLR's colour recipe", "simclr", BOTH, "simclr"),
    "cifar": _in_memory("32×32 images in memory, torchvision's CIFAR10", "cifar", BOTH),
    "own": _in_memory("32×32 images in memory, the user's own class", "own", BOTH),
    "tensors0": _in_memory("A TensorDataset, no workers", "tensors", _pair(workers=0)),
    "tensors2": _in_memory("A TensorDataset, 2 workers", "tensors", _pair(workers=2)),
    "start": Case(
        "The wait for an epoch's first batch, a pool of a tenth",
        "imagenet",
        _pair(persistent=False, workers=len(allowed_cpus()))
        + _pair(", persistent", workers=len(allowed_cpus())),
        epochs=3,
        latency=True,
    ),
}
