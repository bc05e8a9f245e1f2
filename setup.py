"""Declares the C extension. Everything else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

SOURCES = "src/potluck/steps/kernels/csrc"

setup(
    ext_modules=[
        Extension(
            "potluck.steps.kernels._native",
            sources=sorted(glob(f"{SOURCES}/*.c")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            # A fused multiply-add rounds once where Pillow rounds twice, which changes the filter weights.
            extra_compile_args=["-O3", "-ffp-contract=off", "-fvisibility=hidden"],
            # Without a compiler the package still installs, and the libraries' own steps run.
            optional=True,
        )
    ]
)
