import json
import os
from pathlib import Path

import pytest

from tests.support import plain


@pytest.fixture
def plain_replies():
    return json.loads(Path(os.environ[plain.VARIABLE]).read_text())
