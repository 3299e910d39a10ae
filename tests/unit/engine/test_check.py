import pytest

from coda_sglang import cli
from coda_sglang.engine.check import findings
from tests.support.server import IS_OLD

pytestmark = [pytest.mark.admission, pytest.mark.smoke]


def test_the_installed_sglang_fits(capsys):
    assert cli.main(["check"]) == 0
    assert capsys.readouterr().out.count("ok  ") == 4


def test_a_missing_method_is_named(monkeypatch, capsys):
    monkeypatch.delattr("sglang.srt.managers.scheduler.Scheduler._abort_on_queued_limit")
    assert cli.main(["check"]) == 1
    assert "has no managers.scheduler.Scheduler._abort_on_queued_limit" in capsys.readouterr().out


@pytest.mark.parametrize(
    "target",
    [
        "scheduler.Req.output_ids_through_stop",
        "cache_controller.HiCacheController.terminate_prefetch",
        *["scheduler.Scheduler._drop_unadmitted_match"] * (not IS_OLD),
        *["scheduler_components.request_retirer.RequestRetirer.retract"] * (not IS_OLD),
    ],
)
def test_a_missing_attribute_is_named(monkeypatch, capsys, target):
    monkeypatch.delattr(f"sglang.srt.managers.{target}")
    assert cli.main(["check"]) == 1
    assert "{} has no {}".format(*target.split(".")[-2:]) in capsys.readouterr().out


@pytest.mark.parametrize(
    ("method", "changed", "finding"),
    [
        ("_abort_on_queued_limit", lambda self, recv_req, more=0: 0, "Coda expects"),
        ("_prefetch_kvcache", lambda self, batch, req=None: 0, "Coda expects"),
        ("get_num_allocatable_reqs", lambda self, running_bs: 0, "Coda cannot call"),
    ],
)
def test_a_changed_signature_is_named(monkeypatch, capsys, method, changed, finding):
    monkeypatch.setattr(f"sglang.srt.managers.scheduler.Scheduler.{method}", changed)
    assert cli.main(["check"]) == 1
    output = capsys.readouterr().out
    assert finding in output and method in output


def test_a_new_parameter_that_the_hook_passes_on_is_accepted(monkeypatch):
    target = "sglang.srt.managers.scheduler.Scheduler.flush_cache"
    monkeypatch.setattr(target, lambda self, gently=True: 0)
    assert cli.main(["check"]) == 0


def test_another_version_and_a_plugin_list_without_coda_are_named(monkeypatch):
    monkeypatch.setenv("SGLANG_PLUGINS", "other")
    assert [holds for holds, _ in findings()] == [True, False]
    monkeypatch.setattr("sglang.__version__", "2.0.0")
    ((holds, finding),) = findings()
    assert not holds and "Found SGLang 2.0.0" in finding
