"""The count of work done, which the planner keeps and the metrics read."""

import msgspec

from shohin.runtime.speculation.history import Source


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
