"""Maps the source roots to import names. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["coda_sglang", "coda_sglang.*"]),
    package_data={"coda_sglang.bench.simulation": ["timings.json"]},
)
