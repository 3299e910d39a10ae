import pytest

from coda_sglang.config import StartupError
from coda_sglang.engine.cpu import detect
from coda_sglang.engine.startup import hardware

pytestmark = [pytest.mark.admission, pytest.mark.smoke]


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """A machine with no usable GPU, and a function that puts a card on its PCI bus."""
    # SGLang settles on a platform once in a process. That must be this machine's real one.
    detect.is_active()
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(hardware, "_PCI_DEVICES", tmp_path)
    monkeypatch.delenv("SGLANG_PLATFORM", raising=False)

    def add(vendor, device_class):
        (tmp_path / "0000:01:00.0").mkdir()
        (tmp_path / "0000:01:00.0/vendor").write_text(f"{vendor}\n")
        (tmp_path / "0000:01:00.0/class").write_text(f"{device_class}\n")

    return add


@pytest.mark.parametrize(
    ("vendor", "device_class", "activates"),
    [
        pytest.param("0x10de", "0x030200", False, id="NVIDIA GPU with a broken driver"),
        pytest.param("0x1002", "0x120000", False, id="AMD Instinct with a broken driver"),
        pytest.param("0x1002", "0x030000", True, id="integrated graphics"),
        pytest.param("0x8086", "0x020000", True, id="network card"),
    ],
)
def test_it_activates_only_without_gpu_hardware(plug_in, vendor, device_class, activates):
    plug_in(vendor, device_class)
    assert bool(detect.activate()) == activates


def test_it_can_be_asked_for_beside_an_unusable_gpu(plug_in, monkeypatch):
    plug_in("0x10de", "0x030200")
    monkeypatch.setenv("SGLANG_PLATFORM", hardware.CPU_PLATFORM)
    assert detect.activate()


def test_it_stays_out_where_cuda_works(plug_in, monkeypatch):
    assert detect.activate()
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert detect.activate() is None


def test_it_stays_out_of_sglangs_own_cpu_engine(plug_in, monkeypatch):
    assert detect.activate()
    monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", "1")
    assert detect.activate() is None


def test_a_broken_driver_is_named(plug_in, monkeypatch):
    from sglang.srt import platforms

    plug_in("0x10de", "0x030200")
    monkeypatch.setattr(platforms, "_current_platform", None)
    with pytest.raises(StartupError, match="GPU that PyTorch cannot use"):
        hardware.check_driver()


def test_it_never_serves_unless_the_cpu_was_asked_for(tiny_model):
    from sglang.srt.server_args import ServerArgs

    if not detect.is_active():
        pytest.skip("this machine has an accelerator")
    with pytest.raises(StartupError, match="pass --device cpu"):
        ServerArgs(model_path=str(tiny_model)).resolve_once()
