"""How an MLX that is missing, old or of the wrong kind is reported. These need no MLX."""

import sys
from types import SimpleNamespace

import pytest

from shohin.errors import BackendError
from shohin.kernels import registry
from shohin.kernels.reference import ReferenceBackend
from shohin.kernels.registry import is_apple_silicon


def core(version="0.32.4", device="cpu"):
    metal = SimpleNamespace(is_available=lambda: False)
    return SimpleNamespace(__version__=version, default_device=lambda: device, gpu="gpu", metal=metal)


def without_a_device():
    raise RuntimeError("[metal::load_device] No Metal\ndevice available")


FAULTS = {
    "not installed; run: pip install --upgrade .?mlx": None,
    r"0.9.1 is older than 0.32.4; run: pip install --upgrade": core("0.9.1"),
    r"0.32.3 is older than 0.32.4": core("0.32.3"),
    r"CUDA build is not supported": core(device="gpu"),
    r"cannot start .*No Metal device": SimpleNamespace(__version__="0.33.0", default_device=without_a_device),
}


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    monkeypatch.setattr(registry, "is_apple_silicon", is_apple_silicon)  # the real one
    monkeypatch.setattr(registry, "CpuBackend", lambda *_, **__: SimpleNamespace(name="cpu"))


@pytest.mark.parametrize("reason", FAULTS)
def test_auto_on_a_mac_warns_and_takes_the_cpu_where_mlx_stops(mac, monkeypatch, reason):
    monkeypatch.setitem(sys.modules, "mlx.core", FAULTS[reason])
    with pytest.warns(UserWarning, match=f"Using the CPU, because MLX.*{reason}"):
        assert registry.open_backend("auto").name == "cpu"
    with pytest.raises(BackendError, match=reason):
        registry.open_backend("mlx")


def test_auto_never_takes_mlx_on_the_cpu(mac, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx.core", core())
    with pytest.warns(UserWarning, match="no Metal device"):
        assert registry.open_backend("auto").name == "cpu"


def test_auto_on_a_mac_takes_mlx_only_if_it_passes_the_probe(mac, monkeypatch):
    sound = ReferenceBackend()
    monkeypatch.setattr(registry, "open_mlx", lambda *_, **__: sound)
    assert registry.open_backend("auto", notify=pytest.fail) is sound
    sound.load = None
    with pytest.warns(UserWarning, match="Using the CPU, because .* failed on Q1_0"):
        assert registry.open_backend("auto").name == "cpu"
