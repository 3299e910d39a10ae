import pytest
from hypothesis import settings

from tests.support.tiny_model import write_tiny_model

# The same examples on every run, and no deadline for a busy machine to miss.
settings.register_profile("seeded", derandomize=True, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny-model"))
