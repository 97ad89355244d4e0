"""What this process may use of the machine: its affinity, and its container's quotas."""

import ctypes
import os
import sys
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

BANDWIDTH_PROBE_BYTES = 512 << 20  # well beyond any processor's caches


def usable_cores(root: Path = Path("/")) -> int:
    """Beyond the smallest machines, a core's second thread mostly adds waiting at barriers."""
    threads = usable_threads(root)
    return min(threads, max(2, psutil.cpu_count(logical=False) or threads))


def usable_threads(root: Path = Path("/")) -> int:
    """The smaller of the affinity mask and the cgroup quota, and at least one."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _cgroup_folders(root, "cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            counts.append(quota[0] // quota[1])
    return max(1, min(counts))


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be allocated without swapping or passing the cgroup's limit."""
    amounts = [psutil.virtual_memory().available]
    for folder in _cgroup_folders(root, "memory"):
        limit = _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
        if limit:
            # Usage counts the file cache too, which gives way; only anonymous memory does not.
            stat = dict(line.split()[:2] for line in _read(folder / "memory.stat").splitlines())
            amounts.append(limit[0] - int(stat.get("anon") or stat.get("total_rss") or 0))
    return max(0, min(amounts))


def release_free_memory() -> None:
    """glibc keeps the freed pages in the middle of its heaps, so a process would stay at its busiest size."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def fastest(work: Callable[[], object]) -> float:
    """The seconds that `work` takes at best, over a few runs."""
    return min(timeit.repeat(work, number=1, repeat=7))


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, under version 1 or 2; a limit on any of them binds."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / part for part in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """The file's numbers; "max" and -1, which mean no limit, are left out."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
