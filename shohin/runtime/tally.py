"""What the scheduler tells of itself: the work that it has done, and the load that it carries."""

import msgspec

from shohin.runtime.plan import Source


class Tally(msgspec.Struct):
    """What has happened since the metrics last heard."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    queue_seconds: list[float] = []
    first_token_seconds: list[float] = []
    token_gap_seconds: list[float] = []
    drafted: list[Source] = []  # the source of each token
    accepted: list[Source] = []
    lookahead: float | None = None  # the mean `k` of the sequences that drafted


class Backlog(msgspec.Struct, frozen=True):
    """The requests that have yet to run, their prompt tokens and their pictures' pixels."""

    requests: int = 0
    tokens: int = 0
    pixels: int = 0


class Load(msgspec.Struct, frozen=True):
    running_sequences: int = 0
    backlog: Backlog = Backlog()
    used_bytes: int = 0
    cached_bytes: int = 0
    pages: tuple[int, ...] = (0, 0, 0)  # at each precision
    pressure: float = 0.0  # the share of the pool that every sequence's present tokens would take at F16
