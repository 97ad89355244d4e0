"""Compiling kernels, and the cache of their machine code."""

import os
import subprocess
import sys
import time

import pytest

from shohin.errors import BackendError
from shohin.kernels.backend import no_progress
from shohin.kernels.cpu.abi import Kernel
from shohin.kernels.cpu.isa import ISAS, choose_isa, supported_isas
from shohin.kernels.cpu.library import CACHE_VARIABLE, load_kernels, write_object
from shohin.kernels.cpu.pruning import UNUSED_DAYS
from shohin.kernels.cpu.tiling import Tiling
from shohin.kernels.formats import FORMATS

LOAD_ONE = """
import sys
from shohin.kernels.cpu import abi, isa, library
library.load_kernels([abi.Kernel("rows.make_gather")], isa.choose_isa(), lambda *report: print(report[1:]))
print("numba" in sys.modules)
"""


def load_in_new_process(cache, first=""):
    environment = os.environ | {
        CACHE_VARIABLE: str(cache),
        "NUMBA_DISABLE_JIT": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    return subprocess.check_output(
        [sys.executable, "-c", first + LOAD_ONE], env=environment, text=True, stderr=subprocess.STDOUT
    ).splitlines()


def test_a_kernel_is_compiled_once_with_progress_and_numba_stays_out_of_the_process(tmp_path):
    assert load_in_new_process(tmp_path) == ["(0, 1)", "(1, 1)", "False"]
    assert load_in_new_process(tmp_path) == ["False"]


def last_used(folder, days_ago):
    os.utime(folder, (time.time() - days_ago * 86400,) * 2)


def test_a_start_prunes_only_the_long_unused_kernels_of_other_versions(tmp_path):
    load_in_new_process(tmp_path)
    (own,) = (tmp_path / "cpu").iterdir()
    old, recent, foreign, misnamed = (own.with_name(name) for name in ("a" * 20, "b" * 20, "c" * 20, "notes"))
    for folder in old, recent, foreign, misnamed:
        folder.mkdir()
        (folder / ("thesis.txt" if folder is foreign else f"k{'0' * 20}.o")).touch()
        last_used(folder, UNUSED_DAYS + (-1 if folder is recent else 1))
    last_used(own, UNUSED_DAYS + 1)
    assert load_in_new_process(tmp_path) == ["False"]
    assert set(own.parent.iterdir()) == {own, recent, foreign, misnamed}


def test_a_running_process_can_compile_after_its_folder_was_deleted(tmp_path):
    write_object(tmp_path / "gone" / "kernel.o", b"code")
    assert (tmp_path / "gone" / "kernel.o").read_bytes().endswith(b"code")


@pytest.mark.slow
def test_a_damaged_file_is_compiled_again(tmp_path):
    load_in_new_process(tmp_path)
    (path,) = tmp_path.rglob("*.o")
    path.write_bytes(path.read_bytes()[:100])
    assert load_in_new_process(tmp_path) == ["(0, 1)", "(1, 1)", "False"]


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_does_not_stop_a_start(tmp_path):
    (tmp_path / "a file").touch()
    assert load_in_new_process(tmp_path / "a file") == ["(0, 1)", "(1, 1)", "False"]


@pytest.mark.slow
def test_a_temporary_folder_is_needed_only_where_there_is_no_cache(tmp_path):
    no_temporary_folder = f"import tempfile; tempfile.tempdir = {str(tmp_path / 'absent')!r}"
    assert load_in_new_process(tmp_path, no_temporary_folder) == ["(0, 1)", "(1, 1)", "False"]
    (tmp_path / "a file").touch()
    with pytest.raises(subprocess.CalledProcessError) as failed:
        load_in_new_process(tmp_path / "a file", no_temporary_folder)
    assert failed.value.output.endswith(f"(Not a directory) or in a temporary folder; set {CACHE_VARIABLE}\n")


@pytest.mark.slow
def test_a_full_disk_is_named_and_keeps_no_part_of_a_kernel(tmp_path):
    small_files = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    with pytest.raises(subprocess.CalledProcessError) as failed:
        load_in_new_process(tmp_path, small_files)
    assert f"make_gather: cannot write to {tmp_path}" in failed.value.output
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.slow
def test_a_failed_compile_names_the_kernel_and_the_cause():
    with pytest.raises(BackendError, match=r"rows\.make_nothing: AttributeError"):
        load_kernels([Kernel("rows.make_nothing")], choose_isa(), no_progress)


@pytest.mark.slow
@pytest.mark.skipif(ISAS["avx2"] not in supported_isas(), reason="LLVM builds only for its own architecture")
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("avx512-vbmi", "Q1_0"),
        ("avx512-vbmi", "TQ2_0"),
        ("avx512-vnni", "IQ4_NL"),
        ("avx512", "Q8_0"),
        ("avx-vnni", "Q2_0"),
    ],
)
def test_the_instructions_beyond_avx2_compile(name, form):
    kernel = Kernel(
        "matmul.make_matmul", (Tiling(FORMATS[form].layout, ISAS[name], in_triples=form == "TQ2_0"),)
    )
    assert load_kernels([kernel], ISAS[name], no_progress)[kernel] > 0
