"""CI also runs this against the built wheel, which has only the data files that are listed."""

from importlib.resources import files

import pytest

pytestmark = [pytest.mark.admission, pytest.mark.smoke]


@pytest.mark.parametrize("name", ["lab/simulate/timings.json", "lab/report/page.html.jinja"])
def test_a_data_file_is_installed(name):
    assert files("coda_sglang").joinpath(name).is_file()
