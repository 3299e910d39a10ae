"""What differs between SGLang's release lines. Each line's module has the same names."""

from typing import TYPE_CHECKING

from coda_sglang.engine.versions import supported_version

if TYPE_CHECKING or supported_version().major >= 1:
    from coda_sglang.engine.compat.v1_0 import *  # noqa: F403
else:
    from coda_sglang.engine.compat.v0_5 import *  # noqa: F403
