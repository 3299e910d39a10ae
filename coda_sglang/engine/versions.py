"""Which SGLang releases Coda works with."""

from __future__ import annotations

import sglang
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from coda_sglang.config import POLICY_NAME, StartupError

SUPPORTED = ">=0.5.23,<1.1"


def incompatible(cause: str) -> StartupError:
    return StartupError(
        f"Coda {cause}. Found SGLang {sglang.__version__}; Coda supports sglang{SUPPORTED} and "
        "is tested with 1.0.1 and 0.5.23. Install one of those, or use another --schedule-policy."
    )


def supported_version() -> Version:
    try:
        version = Version(sglang.__version__)
    except InvalidVersion:
        raise incompatible("cannot read SGLang's version") from None
    if not SpecifierSet(SUPPORTED).contains(version, prereleases=True):
        raise incompatible("does not support this SGLang")
    return version


def unsupported(mode: str, way_out: str) -> StartupError:
    return StartupError(
        f"--schedule-policy {POLICY_NAME} does not support {mode}. "
        f"{way_out}, or use another --schedule-policy."
    )
