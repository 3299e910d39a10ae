"""What differs between SGLang's release lines. Each line's module has the same names."""

from typing import TYPE_CHECKING

from coda_sglang.engine.versions import supported_version

if TYPE_CHECKING or supported_version().major >= 1:
    from coda_sglang.engine.compat import v1_0 as _line
else:
    from coda_sglang.engine.compat import v0_5 as _line

POLICY_INITIALIZER = _line.POLICY_INITIALIZER
AddReqResult = _line.AddReqResult
Adder = _line.Adder
check_model = _line.check_model
disable_stock_ranking = _line.disable_stock_ranking
cache_bytes = _line.cache_bytes
cache_key = _line.cache_key
drop_match = _line.drop_match
reorder = _line.reorder
staged_tokens = _line.staged_tokens
user_salt = _line.user_salt
