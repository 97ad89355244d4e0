import os
from types import SimpleNamespace

import psutil
import pytest

from shohin import host

GIB = 1 << 30


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(128)), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))


def container(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_without_cgroups_the_host_decides(tmp_path):
    assert (host.usable_cores(tmp_path), host.free_memory(tmp_path)) == (64, 100 * GIB)


def test_affinity_bounds_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5, 9})
    assert host.usable_cores(container(tmp_path, "0::/", {"cpu.max": "800000 100000"})) == 3


def test_a_system_without_affinity_counts_its_processors(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert host.usable_cores(tmp_path) == 8


@pytest.mark.parametrize(("quota", "cores"), [(200000, 2), (250000, 2), (50000, 1), (None, 64)])
def test_a_quota_is_rounded_down_to_at_least_one_core(tmp_path, quota, cores):
    v1 = {"cpu/pod/cpu.cfs_quota_us": quota or -1, "cpu/pod/cpu.cfs_period_us": 100000}
    v2 = {"pod/cpu.max": f"{quota or 'max'} 100000"}
    assert host.usable_cores(container(tmp_path / "v1", "4:memory:/x\n3:cpu,cpuacct:/pod", v1)) == cores
    assert host.usable_cores(container(tmp_path / "v2", "0::/pod", v2)) == cores


def test_an_ancestors_limit_binds(tmp_path):
    files = {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}
    files |= {"pod/memory.max": GIB, "pod/app/memory.max": "max"}
    root = container(tmp_path, "0::/pod/app", files)
    assert (host.usable_cores(root), host.free_memory(root)) == (3, GIB)


def test_only_anonymous_memory_counts_against_the_limit(tmp_path):
    v1 = {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.stat": f"cache {GIB}\ntotal_rss {GIB}"}
    v2 = {"memory.max": 4 * GIB, "memory.stat": f"anon {GIB}\nfile {2 * GIB}"}
    assert host.free_memory(container(tmp_path / "v1", "4:memory:/", v1)) == 3 * GIB
    assert host.free_memory(container(tmp_path / "v2", "0::/", v2)) == 3 * GIB
