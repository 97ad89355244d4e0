"""The choices that change the kernels' speed but not their results, and the file that keeps the best."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from llvmlite import binding

from shohin import host
from shohin.kernels.cpu.isa import Isa, TileShape
from shohin.kernels.cpu.library import cache_root
from shohin.saving import partial_path

_MOST_LANES, _TALLEST = 64, 8  # by which a tile may overhang a tensor


class Candidate(NamedTuple):
    """Another value for one field of an `Isa`."""

    field: str
    value: Any
    weights: str  # the format on which it is timed

    @property
    def name(self) -> str:
        shape = self.value
        return (
            f"{self.field}={f'{shape.lanes}x{shape.heights[-1]}' if isinstance(shape, TileShape) else shape}"
        )

    def applied(self, isa: Isa) -> Isa:
        return replace(isa, **{self.field: self.value})


class Tuning(msgspec.Struct, frozen=True):
    version: Literal[1]
    threads: int
    winners: list[str]  # candidates' names; one that this release does not offer is passed over

    def applied(self, isa: Isa) -> Isa:
        for candidate in candidates(isa):
            if candidate.name in self.winners:
                isa = candidate.applied(isa)
        return isa


def candidates(isa: Isa) -> list[Candidate]:
    def shapes(field: str, fewest_lanes: int, weights: str) -> list[Candidate]:
        shape = getattr(isa, field)
        return [Candidate(field, each, weights) for each in _reshaped(shape, fewest_lanes)] if shape else []

    lanes = max(8, isa.register_lanes)
    return [
        *(Candidate("lookup_tokens", n, "Q2_0_G128") for n in (0, 2 * lanes) if n != isa.lookup_tokens),
        *shapes("low_bit_tile", lanes, "Q2_0_G128"),
        *shapes("table_tile", 4 * isa.register_lanes, "Q1_0"),
        *shapes("byte_tile", lanes, "Q8_0"),
        *(Candidate("streams", count, "Q1_0") for count in (1, 4) if count != isa.streams),
        *(Candidate("prefetch_distance", distance, "Q1_0") for distance in (0, 2 * isa.prefetch_distance)),
    ]


def _reshaped(shape: TileShape, fewest_lanes: int) -> list[TileShape]:
    """Half as wide and twice as tall, or the reverse, so that its sums take as many registers."""
    sizes = (shape.lanes // 2, shape.heights[-1] * 2), (shape.lanes * 2, shape.heights[-1] // 2)
    return [
        TileShape(lanes, tuple(1 << power for power in range(tallest.bit_length())))
        for lanes, tallest in sizes
        if fewest_lanes <= lanes <= _MOST_LANES and tallest <= _TALLEST
    ]


def tuning_path(isa: Isa) -> Path:
    """Unlike machines may share a home folder, so each kind has its own file."""
    return (
        cache_root() / "cpu" / f"tuning-{binding.get_host_cpu_name()}-{isa.name}-{host.usable_cores()}.json"
    )


def read_tuning(isa: Isa) -> Tuning:
    """It is a cache, so the defaults stand in for a file that is missing, damaged or from a later release."""
    defaults = Tuning(1, host.usable_cores(), [])
    try:
        tuning = msgspec.json.decode(tuning_path(isa).read_bytes(), type=Tuning)
    except (OSError, msgspec.DecodeError):
        return defaults
    return tuning if tuning.threads in thread_counts() else defaults


def write_tuning(isa: Isa, tuning: Tuning) -> None:
    path = tuning_path(isa)
    path.parent.mkdir(parents=True, exist_ok=True)
    with partial_path(path.parent) as partial:
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(tuning)) + b"\n")
        partial.replace(path)


def thread_counts() -> list[int]:
    """The default first. Fewer may leave out efficiency cores, or be all that memory can feed."""
    cores = host.usable_cores()
    return list(dict.fromkeys([cores, host.usable_threads(), -(-3 * cores // 4), -(-cores // 2)]))
