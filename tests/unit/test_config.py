import pytest

from coda_sglang.config import StartupError, live_changes


def test_a_live_change_may_be_text():
    changes = live_changes({"enabled": "False", "max_park_s": "90", "overload": False})
    assert changes == {"enabled": False, "max_park_s": 90, "overload": "off"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_park_s": -1}, "max_park_s must be a finite number from 0, not -1."),
        ({"enabled": "no"}, "enabled must be true or false, not 'no'."),
        ({"overload": "on"}, "overload must be auto or off, not 'on'."),
    ],
)
def test_a_bad_live_change_names_no_launch_flag_or_default(changes, message):
    with pytest.raises(StartupError) as refusal:
        live_changes(changes)
    assert str(refusal.value) == message
