"""CI also runs this against the built wheel, which has only the data files that are listed."""

import ast
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

pytestmark = [pytest.mark.admission, pytest.mark.smoke]


@pytest.mark.parametrize("name", ["lab/simulate/timings.json", "lab/report/page.html.jinja"])
def test_a_data_file_is_installed(name):
    assert files("coda_sglang").joinpath(name).is_file()


# What SGLang requires, and then what those packages require.
WITH_SGLANG = {
    *("sglang", "aiohttp", "flashinfer", "msgspec", "numpy", "packaging", "prometheus_client"),
    *("psutil", "requests", "torch", "transformers", "zmq"),
    *("huggingface_hub", "jinja2", "rich", "starlette", "triton", "typer"),
}


def test_the_server_needs_no_package_that_sglang_does_not_bring():
    imported, root = set(), Path(str(files("coda_sglang")))
    for path in root.rglob("*.py"):
        # The fleet is an extra, which brings Ray.
        if path.relative_to(root).parts[0] not in ("lab", "fleet"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import):
                    imported |= {name.name for name in node.names}
                elif isinstance(node, ast.ImportFrom):
                    imported.add(node.module)
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert packages - WITH_SGLANG == {"coda_sglang", "coda_kernels"}


def test_a_server_command_loads_nothing_of_the_laboratory():
    program = (
        "import sys; from coda_sglang.cli import main; main(['status', '--help']); "
        "sys.exit(any(name.startswith('coda_sglang.lab') for name in sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0
