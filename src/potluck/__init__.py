"""A drop-in `torch.utils.data.DataLoader` whose jobs share their preprocessing.

Names are imported on first use, because the server and most commands must start without torch.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from potluck.integrations import install
    from potluck.loader import DataLoader
    from potluck.memo import shared
    from potluck.tuning.tuner import tune

__all__ = ["DataLoader", "install", "shared", "tune"]
__version__ = "0.1.0"


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "DataLoader":
            from potluck.integrations import frameworks
            from potluck.loader import DataLoader

            frameworks.watch()
            return DataLoader
        if name == "install":
            from potluck.integrations import install

            return install
        if name == "shared":
            from potluck.memo import shared

            return shared
        if name == "tune":
            from potluck.tuning.tuner import tune

            return tune
        raise AttributeError(f"module 'potluck' has no attribute {name!r}")
