import pytest

from shohin.errors import BackendError
from shohin.kernels.cpu import CpuBackend
from shohin.kernels.cpu.isa import ISAS, VARIABLE, supported_isas


def test_the_fastest_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    assert CpuBackend().isa.name == supported_isas()[0].name
    assert supported_isas()[-1].name == "portable"


def test_the_variable_forces_one(monkeypatch):
    monkeypatch.setenv(VARIABLE, "Portable")
    assert CpuBackend(threads=1).description == "portable, 1 thread"


@pytest.mark.parametrize(
    "name", ["sse9", next(name for name, isa in ISAS.items() if isa not in supported_isas())]
)
def test_one_that_cannot_run_here_is_refused(monkeypatch, name):
    monkeypatch.setenv(VARIABLE, name)
    with pytest.raises(BackendError, match=f"{name}.*runs only.*portable"):
        CpuBackend()
