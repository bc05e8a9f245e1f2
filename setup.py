"""Declares the C extensions. Everything else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup


def native(package: str, *flags: str) -> Extension:
    folder = f"src/{package.replace('.', '/')}/csrc"
    return Extension(
        f"{package}._native",
        sources=sorted(glob(f"{folder}/*.c")),
        depends=sorted(glob(f"{folder}/*.h")),
        extra_compile_args=["-O3", "-fvisibility=hidden", *flags],
        # Without a compiler the package still installs, and the libraries' own code runs.
        optional=True,
    )


setup(
    ext_modules=[
        # A fused multiply-add rounds once where Pillow rounds twice, which changes the filter weights.
        # The second flag changes no result. It lets loops that choose between floats be vectorised.
        native("potluck.transforms.kernels", "-ffp-contract=off", "-fno-trapping-math"),
        native("potluck.decode.jpeg"),
        native("potluck.ahead"),
        native("potluck.decode.ffmpeg_log"),
        native("potluck.loader.fetch.stacks"),
    ]
)
