"""A drop-in `torch.utils.data.DataLoader` whose jobs share their preprocessing.

Names are imported on first use, because the server and most commands must start without torch.
"""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from potluck.integrations import install
    from potluck.loader import DataLoader
    from potluck.memo import shared
    from potluck.tuning.tuner import tune

__all__ = ["DataLoader", "install", "shared", "tune"]
__version__ = "0.1.0"

_MODULES = {"DataLoader": "loader", "install": "integrations", "shared": "memo", "tune": "tuning.tuner"}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'potluck' has no attribute {name!r}")
        module = importlib.import_module(f"potluck.{_MODULES[name]}")
        if name == "DataLoader":
            importlib.import_module("potluck.integrations.frameworks").watch()
        return getattr(module, name)
