import numpy as np
import pytest

from coda_sglang.config import CodaConfig, StartupError, live_changes


def test_a_live_change_may_be_text():
    changes = live_changes({"enabled": "False", "max_park_s": "90", "overload": False})
    assert changes == {"enabled": False, "max_park_s": 90, "overload": "off"}


def test_a_switch_may_be_0_or_1():
    assert live_changes({"enabled": 0})["enabled"] is False
    assert live_changes({"enabled": "1"})["enabled"] is True


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"park_budget": 0}, "park_budget must be a share above 0, up to 1, not 0."),
        ({"park_budget": 10}, "park_budget must be a share above 0, up to 1, not 10."),
        ({"max_park_s": -1}, "max_park_s must be a number from 0 to 1e50, not -1."),
        (
            {"target_base_s": 1e306},
            "target_base_s must be a number from 1e-50 to 1e50, not 1e+306.",
        ),
        ({"enabled": "no"}, "enabled must be true or false, not 'no'."),
        ({"park_budget": True}, "park_budget must be a share above 0, up to 1, not True."),
        ({"max_park_s": "nan"}, "max_park_s must be a number from 0 to 1e50, not 'nan'."),
        ({"max_park_s": None}, "max_park_s must be a number from 0 to 1e50, not None."),
        ({"overload": "on"}, "overload must be auto or off, not 'on'."),
    ],
)
def test_a_bad_live_change_names_no_launch_flag_or_default(changes, message):
    with pytest.raises(StartupError) as refusal:
        live_changes(changes)
    assert str(refusal.value) == message


@pytest.mark.parametrize(
    ("given", "bound_s", "budget"),
    [
        ({}, 480, 0.1),
        ({"max_park_s": 90}, 90, 0.1),
        ({"max_park_s": 90, "park_budget": 0.2}, 90, 0.2),
    ],
)
def test_setting_the_bound_leaves_the_budget_as_it_is(given, bound_s, budget):
    config = CodaConfig(**live_changes(given | {"enabled": True})).resolved(has_storage=False)
    assert (config.max_park_s, config.park_budget) == (bound_s, budget)


def test_flags_and_keywords_take_values_as_people_write_them(tmp_path):
    given = {"park_budget": ".5", "frontier": "1e2", "tau_ms": np.int64(7), "record": tmp_path}
    given |= {"user_header": "X-User", "keep_prefixes": "TRUE", "attention": False}
    config = CodaConfig.from_keywords({f"coda_{name}": value for name, value in given.items()})
    assert [getattr(config, name) for name in given] == [
        *(0.5, 100, 7, str(tmp_path)),
        *("x-user", True, "off"),
    ]
