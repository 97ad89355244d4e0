"""The command that checks a card: its scripts on a tiny model, and its agenda with stand-ins for them."""

import time
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path

import anyio
import psutil
import pytest
from filelock import ReadWriteLock

from shohin.kernels.cuda import CudaBackend
from shohin.kernels.reference import ReferenceBackend
from tests.kernels.cuda.emulator import Emulator
from tests.support.model_files import write_tiny_model

pytestmark = pytest.mark.cuda


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return import_module


@pytest.fixture
def model(tmp_path, backend, monkeypatch):
    monkeypatch.setattr("shohin.kernels.registry.CudaBackend", lambda: backend)
    monkeypatch.setattr("shohin.kernels.registry.CpuBackend", lambda *_, **__: ReferenceBackend())
    return str(
        write_tiny_model(
            tmp_path / "tiny.gguf", format="Q8_0", layers=1, hidden=32, inner=32, heads=1, kv_heads=1
        )
    )


def test_a_seeded_answer_is_the_same_in_a_batch_from_the_cache_and_with_a_draft(script, model):
    findings = anyio.run(script("cuda_answers").findings, model, 8)
    assert list(findings.values()) == [True] * 5, findings


def test_a_model_is_timed(script, model, tmp_path):
    speed = script("cuda_speed")
    with closing(ReadWriteLock(tmp_path / "lock")) as card:
        figures = anyio.run(speed.through_engine, model, speed.Workload(4, 3, 16, 2, 1), card)
    assert [figure > 0 for figure in figures] == [True] * 3


def test_a_job_that_passes_its_deadline_is_ended_with_its_children(script):
    check = script("cuda_check")
    job = check.Job("slow", ["sh", "-c", "sleep 60 & echo $!; wait"])
    job.run(time.monotonic() + 0.5)
    assert job.outcome == check.LATE
    with suppress(psutil.NoSuchProcess):
        child, patience = psutil.Process(int(job.last_line)), time.monotonic() + 10
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < patience
            time.sleep(0.01)


def test_the_tables_give_each_speed_the_cost_of_order_and_all_that_did_not_pass(script, tmp_path):
    check = script("cuda_check")
    agenda = check.Agenda(CudaBackend(Emulator(memory=6 << 30)), tmp_path, None)
    for job in agenda.jobs:
        assert all(Path(word).exists() for word in job.command if str(word).endswith(".py"))
        figures = "100 2000 50" if job.variables.get(check.ORDER_VARIABLE) == "free" else "99 1800 50"
        fails = job.name in ("writing 8B Q2_0", "answers of 1.7B Q1_0, int8")
        job.command = ["sh", "-c", f"echo {figures}; exit {fails:d}"]
    agenda.run(60)
    speeds, outcomes = list(agenda.speed_table()), "\n".join(agenda.outcome_table())
    assert speeds[1:7] == [
        "| 1.7B Q1_0 | f16 | fixed | 99 | 1,800 | 50 |",
        "| 1.7B Q1_0 | wgmma | fixed | 99 | 1,800 | 50 |",
        "| 1.7B Q1_0 | int8 | fixed | 99 | 1,800 | 50 |",
        "| 1.7B Q1_0 | f16 | free | 100 | 2,000 | 50 |",
        "| 1.7B Q1_0 | f16 | cost of fixed | 1.0% | 10.0% | 0.0% |",
        "| 1.7B Q1_0 | dp4a | fixed | 99 | 1,800 | 50 |",
    ]
    for line in (
        "| tests | passed |",
        "| answers of 1.7B Q1_0, int8 | FAILED |",
        "| answers of a trained model, f16 | skipped |",
        "| timing 8B Q2_0, f16, fixed | FAILED | 0 | it needs writing 8B Q2_0 |",
        "| timing 27B PTQ1_0, f16, fixed | skipped | 0 | it needs 7 GiB free on the card |",
    ):
        assert line in outcomes
