from coda_sglang.lab.load.local_server import _reason

LOG = """httpx.HTTPStatusError: Client error '404 Not Found' for an optional file
[12:00:01] Scheduler hit an exception: Traceback (most recent call last):
ValueError: the cause
RuntimeError: a worker has died
"""


def test_a_failed_start_is_not_blamed_on_an_error_that_sglang_got_over(tmp_path):
    (tmp_path / "log").write_text(LOG)
    assert _reason(tmp_path / "log") == "ValueError: the cause"
