"""Check and time everything on an NVIDIA card within ten minutes, and print the tables of docs/figures.md.

    python benchmarks/cuda_check.py

It needs the `dev` extra and 20 GB of temporary files, and downloads nothing. The checks run side by side
while files of random weights are written. Then models load side by side, and are timed one at a time.
Whatever the time does not reach is listed, and makes it exit with 1, as does a failure.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import product, repeat
from pathlib import Path
from typing import NamedTuple

import psutil
from huggingface_hub import try_to_load_from_cache

from shohin import ShohinError
from shohin.kernels.cuda import CudaBackend
from shohin.kernels.cuda.arithmetic import (
    ORDER_VARIABLE,
    PRODUCTS_VARIABLE,
    Arithmetic,
    Order,
    Products,
    possible_products,
)

ROOT = Path(__file__).parent.parent
TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKING_SHARE = 0.45  # of the time
ENGINE_GIGABYTES, KV_MEMORY = 18, "8GB"  # for each of the engines that share a card
PYTEST = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "cuda and not (mlx or ray)"
# Collecting the others takes time, and clients and libraries that a machine without a network may lack.
KERNEL_TESTS = "tests/kernels", "--ignore", "tests/kernels/wasm"
TESTS = (
    *KERNEL_TESTS,
    "tests/image",
    *(f"tests/models/test_{name}.py" for name in ("hybrids", "vision", "draft_heads")),
    "tests/actors/test_disk.py",
)
SANITIZED = "as_wide or picture_may_share or same_bits_in_a_prompt or bytes_in_a_rotated or Q8-Q4"
PASSED, FAILED, SKIPPED, LATE = "passed", "FAILED", "skipped", "OUT OF TIME"


class Subject(NamedTuple):
    size: str
    format: str
    gigabytes: float  # that a card must have free

    def __str__(self) -> str:
        return f"{self.size} {self.format}".upper()


SMALL, MIDDLING, LARGE = Subject("1.7b", "q1_0", 1.5), Subject("8b", "q1_0", 2.5), Subject("27b", "q1_0", 5)
SUBJECTS = SMALL, MIDDLING, LARGE, Subject("27b", "ptq1_0", 7), Subject("8b", "q2_0", 3.5)
HYBRID = Subject("2b", "ptq1_0", 2.5)  # small enough to compare with the CPU


@dataclass(eq=False)
class Job:
    """A command, and what came of it."""

    name: str
    command: Sequence[str | Path]
    variables: Mapping[str, str] = field(default_factory=dict)
    lacks: str = ""  # what it is skipped for want of
    after: "Job | None" = None
    outcome: str = ""
    last_line: str = ""
    seconds: float = 0

    def run(self, deadline: float) -> None:
        while self.after and not self.after.outcome and time.monotonic() < deadline + 1:
            time.sleep(0.1)
        started = time.monotonic()
        if self.lacks:
            self.outcome, self.last_line = SKIPPED, f"it needs {self.lacks}"
        elif self.after and self.after.outcome != PASSED:
            self.outcome, self.last_line = self.after.outcome or LATE, f"it needs {self.after.name}"
        else:
            self.outcome = self._execute(deadline - started) if started < deadline else LATE
        self.seconds = time.monotonic() - started
        print(f"{self.name}: {self.outcome}. {self.last_line}", file=sys.stderr, flush=True)

    @property
    def figures(self) -> list[float]:
        return [float(word) for word in self.last_line.split()]

    def _execute(self, seconds: float) -> str:
        variables = {**os.environ, "HF_HUB_OFFLINE": "1", **self.variables}
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            process = psutil.Popen(self.command, cwd=ROOT, env=variables, stdout=output, stderr=errors)
            try:
                status = process.wait(seconds)
            except psutil.TimeoutExpired:
                status = None
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                process.wait()
            for file in output, errors:
                file.seek(0)
            lines, complaints = output.read().strip().splitlines(), errors.read().strip().splitlines()
        self.last_line = (lines or complaints or [""])[-1]
        if status:
            print(*lines[-60:], *complaints[-60:], sep="\n", file=sys.stderr)
        return LATE if status is None else FAILED if status else PASSED


def script(name: str, *arguments: str | Path) -> list[str | Path]:
    return [sys.executable, ROOT / "benchmarks" / name, *arguments]


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def variables_of(arithmetic: Arithmetic) -> dict[str, str]:
    return {PRODUCTS_VARIABLE: arithmetic.products, ORDER_VARIABLE: arithmetic.order}


def rivals_of(usual: Products, possible: Sequence[Products]) -> list[Arithmetic]:
    """What might take the default's place. dp4a cannot beat tensor cores, and has no free order."""
    rivals = [Arithmetic(each) for each in possible if each not in (usual, Products.DP4A)]
    return rivals if usual is Products.DP4A else [*rivals, Arithmetic(usual, Order.FREE)]


class Agenda:
    """All the jobs for one card."""

    def __init__(self, backend: CudaBackend, folder: Path, trained: str | None) -> None:
        self._folder, self._free = folder, backend.free_memory() / 2**30
        self._engines = max(1, int(self._free // ENGINE_GIGABYTES))
        possible = possible_products(backend.device)
        choices, rivals = [Arithmetic(each) for each in possible], rivals_of(possible[0], possible)
        self._files = {each: self._file(each) for each in (*SUBJECTS, HYBRID)}
        pack, picture = self._image()
        self._writers = [*self._files.values(), pack]
        self._checks = [*self._tests(), *self._answers(trained, choices)]

        first = [*product((SMALL, MIDDLING, LARGE), choices[:1]), *product((SMALL, MIDDLING), rivals)]
        later = [*product(SUBJECTS, choices[:1]), *product([LARGE], rivals), *product([SMALL], choices)]
        self._speeds = {each: self._speed(*each) for each in (*first, *later)}
        lacks = self._room_for(6) if find_spec("torch") else "PyTorch"
        self._pytorch = Job("1.7B in PyTorch", script("cuda_speed.py", "--pytorch", "1.7b"), lacks=lacks)
        self._last = picture, self._pytorch
        self.jobs = [*self._checks, *self._writers, *self._speeds.values(), *self._last]

    def run(self, seconds: float) -> None:
        """Files are written in the background, and a job waits only for its own."""
        started = time.monotonic()

        def run_all(jobs: Iterable[Job], side_by_side: int, share: float = 1) -> None:
            with ThreadPoolExecutor(side_by_side) as pool:
                list(pool.map(Job.run, jobs, repeat(started + share * seconds)))

        with ThreadPoolExecutor(1) as background:
            background.submit(run_all, self._writers, len(self._writers))
            run_all(self._checks, max(1, int(self._free // 2)), CHECKING_SHARE)
        run_all(self._speeds.values(), self._engines)
        run_all(self._last, 1)

    def speed_table(self) -> Iterator[str]:
        yield "| | products | order | decode | prefill | 32 streams, total |\n|---|---|---|--:|--:|--:|"
        speeds = {key: job.figures for key, job in self._speeds.items() if job.outcome == PASSED}
        for subject, choice in sorted(speeds, key=lambda key: SUBJECTS.index(key[0])):
            figures, fixed = speeds[subject, choice], speeds.get((subject, Arithmetic(choice.products)))
            yield row(str(subject), *choice, *(f"{each:,.0f}" for each in figures))
            if choice.order is Order.FREE and fixed:
                costs = (f"{1 - ours / free:.1%}" for ours, free in zip(fixed, figures, strict=True))
                yield row(str(subject), choice.products, "cost of fixed", *costs)
        if self._pytorch.outcome == PASSED:
            yield row("1.7B, PyTorch", "bf16", "", *(f"{each:,.0f}" for each in self._pytorch.figures))

    def outcome_table(self) -> Iterator[str]:
        yield "| | outcome | seconds | |\n|---|---|--:|---|"
        for job in self.jobs:
            if job.outcome != PASSED or job not in (*self._writers, *self._speeds.values(), self._pytorch):
                yield row(job.name, job.outcome, f"{job.seconds:.0f}", job.last_line)

    def _room_for(self, gigabytes: float) -> str:
        return f"{gigabytes} GiB free on the card" if self._free < gigabytes else ""

    def _path(self, subject: Subject) -> Path:
        return self._folder / f"{subject.size}-{subject.format}.gguf"

    def _file(self, subject: Subject) -> Job:
        command = script(
            "make_model.py", self._path(subject), "--size", subject.size, "--format", subject.format
        )
        return Job(f"writing {subject}", command, lacks=self._room_for(subject.gigabytes))

    def _image(self) -> tuple[Job, Job]:
        path, lacks = self._folder / "pack", self._room_for(5)
        pack = Job(
            "writing an image model", [sys.executable, "-m", "benchmarks.make_image_pack", path], lacks=lacks
        )
        flags = "-m", path, "--backend", "cuda", "--prompt", "A bonsai", "--out", self._folder
        command = sys.executable, "-m", "shohin", "image", *flags
        return pack, Job("a picture from a full-size model", command, lacks=lacks, after=pack)

    def _tests(self) -> Iterator[Job]:
        workers, sanitizer = max(1, min(6, int(self._free // 2))), shutil.which("compute-sanitizer")
        yield Job("tests", [*PYTEST, *TESTS, "-n", str(workers), "-k", "not test_compiling"])
        lacks = "" if find_spec("openai") else "openai"  # which that folder's conftest.py imports
        yield Job("encoders' tests", [*PYTEST, "tests/api/test_encoder.py"], lacks=lacks)
        for tool in "memcheck", "racecheck":
            flags = "--tool", tool, "--error-exitcode", "1"
            command = sanitizer or "", *flags, *PYTEST, *KERNEL_TESTS, "-k", SANITIZED
            yield Job(tool, command, lacks="" if sanitizer else "compute-sanitizer")

    def _answers(self, trained: str | None, choices: Sequence[Arithmetic]) -> Iterator[Job]:
        """Random weights run too, since a trained model's may be floats, which always take f16."""
        for subject, each in (HYBRID, choices[0]), *product([SMALL], choices):
            file, command = self._files[subject], script("cuda_answers.py", self._path(subject))
            yield Job(f"answers of {subject}, {each.products}", command, variables_of(each), file.lacks, file)
        command, lacks = (
            script("cuda_answers.py", trained or ""),
            "" if trained else f"--model, or {TRAINED} cached",
        )
        for each in choices:
            yield Job(f"answers of a trained model, {each.products}", command, variables_of(each), lacks)

    def _speed(self, subject: Subject, arithmetic: Arithmetic) -> Job:
        sharing = ("--lock", self._folder / "lock", "--kv-memory", KV_MEMORY) if self._engines > 1 else ()
        file, command = self._files[subject], script("cuda_speed.py", self._path(subject), *sharing)
        return Job(
            f"timing {subject}, {', '.join(arithmetic)}", command, variables_of(arithmetic), file.lacks, file
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help=f"a trained model. Default: {TRAINED}, if it is cached")
    parser.add_argument("--minutes", type=float, default=9.5)
    arguments = parser.parse_args()
    is_cached = isinstance(try_to_load_from_cache(TRAINED, "model.safetensors"), str)
    trained = arguments.model or (TRAINED if is_cached else None)
    if trained and Path(trained).exists():
        trained = str(Path(trained).resolve())  # the jobs run in the checkout

    backend = CudaBackend()
    card = f"{backend.device.name}, {backend.device.versions}"
    print(f"{card}; a copy moves {backend.bandwidth() / 1e9:,.0f} GB/s\n")
    with tempfile.TemporaryDirectory() as folder:
        agenda = Agenda(backend, Path(folder), trained)
        agenda.run(60 * arguments.minutes)
        print(*agenda.speed_table(), "", *agenda.outcome_table(), sep="\n", flush=True)
    sys.exit(any(job.outcome not in (PASSED, SKIPPED) for job in agenda.jobs))


if __name__ == "__main__":
    try:
        main()
    except ShohinError as error:
        sys.exit(str(error))
