from dataclasses import replace
from pathlib import Path

import pytest

from shohin import host
from shohin.api.cli.tune import tune
from shohin.kernels.cpu import CpuBackend, trials, tuning
from shohin.kernels.cpu.isa import ISAS, TileShape, choose_isa
from shohin.kernels.cpu.tuning import Tuning, candidates, read_tuning, tuning_path, write_tuning

STORED = Path(__file__).parents[2] / "stored/0.2.0/tuning.json"


@pytest.fixture(autouse=True)
def own_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "cache_root", lambda: tmp_path)
    (tmp_path / "cpu").mkdir()


def test_a_stored_file_still_applies():
    avx2 = ISAS["avx2"]
    tuning_path(avx2).write_bytes(STORED.read_bytes())
    stored = read_tuning(avx2)
    assert stored.threads == 1
    assert stored.applied(avx2) == replace(avx2, prefetch_distance=4096, low_bit_tile=TileShape(32, (1, 2)))


def test_the_back_end_takes_the_winners_but_not_over_what_it_is_told():
    isa = choose_isa()
    write_tuning(isa, Tuning(1, count := tuning.thread_counts()[-1], ["prefetch_distance=0", "tile=9x9"]))
    assert (CpuBackend().isa, CpuBackend().threads) == (replace(isa, prefetch_distance=0), count)
    assert (CpuBackend(7, isa).isa, CpuBackend(7, isa).threads) == (isa, 7)


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff", b'{"version": 2, "threads": 1, "winners": []}', b'{"version":1,"threads":0,"winners":[]}'],
)
def test_a_file_that_cannot_be_used_leaves_the_defaults(content):
    tuning_path(choose_isa()).write_bytes(content)
    assert (CpuBackend().isa, CpuBackend().threads) == (choose_isa(), host.usable_cores())


@pytest.mark.parametrize("isa", ISAS.values(), ids=ISAS)
def test_each_candidate_differs_from_the_default_and_has_a_name_of_its_own(isa):
    offered = candidates(isa)
    assert all(each.applied(isa) != isa for each in offered)
    assert len({each.name for each in offered}) == len(offered)


def test_the_best_of_each_field_is_kept_if_it_gains_enough(monkeypatch, capsys):
    further = f"prefetch_distance={2 * choose_isa().prefetch_distance}"
    gains = {"prefetch_distance=0": 1.1, further: 1.2, "threads=3": 1.05, "threads=2": 1.04}
    monkeypatch.setattr(trials, "_gains", lambda name, *_: [gains.get(name, 1.02)] * 3)
    monkeypatch.setattr(trials, "load_kernels", lambda *_: None)
    monkeypatch.setattr(trials, "_WIDTH", 256)
    monkeypatch.setattr(host, "usable_cores", lambda: 4)
    tune()
    assert read_tuning(choose_isa()) == Tuning(1, 3, [further])
    kept = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.endswith("kept")]
    assert kept == [further, "threads=3"]


@pytest.mark.slow
def test_every_candidate_runs_and_gives_the_default_bits(monkeypatch):
    monkeypatch.setattr(trials, "_NETWORK_BYTES", 2 << 20)
    monkeypatch.setattr(trials, "_ROUNDS", 1)
    _, results = trials.tune(choose_isa(), lambda *_: None)  # it raises if any bit differs
    assert {each.name for each in candidates(choose_isa())} <= {trial.name for trial in results}
