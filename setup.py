"""Maps the source roots to import names. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["coda_sglang", "coda_sglang.*"]),
        "coda_kernels",
        "coda_calibration",
    ],
    # triton_kernels/ itself must never be a package: sglang-kernel installs one of that name.
    package_dir={
        "coda_sglang": "coda_sglang",
        "coda_kernels": "triton_kernels/coda_kernels",
        "coda_calibration": "calibration/coda_calibration",
    },
)
