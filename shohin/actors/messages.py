"""Everything that the actors say to one another. Each message names who gets it, and never changes.

    caller -Submit-> intake -Admit-> scheduler -deltas-> the request's outbox
                                      |     ^
                               Planned|     |Stepped
                                      v     |
                                      masker <------Drawn------+
                                        |                      |
                                        +-Masked-> drafter -Drafted-> target

One step goes round that ring at a time, so none of its mailboxes can fill. Beside it, the scheduler
sends a `Report` after each turn, and the pressure actor answers with `Advice`.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import ClassVar, Literal

import msgspec

from shohin.actors.mailbox import Reply
from shohin.actors.outbox import Outbox
from shohin.grammar import Constraint
from shohin.grammar.vocabulary import Mask
from shohin.runtime.admission import Prompt
from shohin.runtime.guide import Guide
from shohin.runtime.kv_policy import KvCacheLevel
from shohin.runtime.options import GenerationOptions
from shohin.runtime.plan import Deferred, Gain, Plan, Proposal, Ruling
from shohin.runtime.rates import RequestRates
from shohin.runtime.sequence import Request
from shohin.runtime.tally import Load, Tally
from shohin.runtime.trail import Trail

Actor = Literal["intake", "scheduler", "masker", "drafter", "target", "pressure", "metrics"]
Outcome = Literal["stop", "length", "cancelled", "stalled", "invalid", "overloaded", "error"]
# What a request does if the queue is full. One that joins belongs with another that has a place already.
WhenFull = Literal["wait", "refuse", "join"]


class Message(msgspec.Struct, frozen=True, eq=False):
    to: ClassVar[tuple[Actor, ...]]


Send = Callable[[Message], None]  # never waits


class Submit(Message, frozen=True):
    to = ("intake",)
    prompt: Prompt
    has_pictures: bool
    options: GenerationOptions
    constraints: Sequence[Constraint]
    when_full: WhenFull
    sent_at: float
    trail: Trail
    outbox: Outbox
    admitted: Reply[Request]


class Admit(Message, frozen=True):
    to = ("scheduler",)
    request: Request
    trail: Trail
    outbox: Outbox


class Planned(Message, frozen=True):
    to = ("masker",)
    plan: Plan


class Masks(msgspec.Struct, frozen=True):
    """For the next token of each constrained sequence in a step, by its number."""

    ready: Mapping[int, Mask | None] = {}
    awaited: Mapping[int, Future[Ruling]] = {}  # being made while the forward pass runs
    patience: float = 0.0  # the seconds that those may still take after it


class Masked(Message, frozen=True):
    to = ("drafter",)
    plan: Plan
    masks: Masks
    guides: Mapping[int, Guide | None]  # the cheap ones, lent for as long as it takes to draft


class Drafted(Message, frozen=True):
    to = ("target",)
    plan: Plan
    masks: Masks
    proposals: Mapping[int, Proposal]


class Drawn(Message, frozen=True):
    to = ("masker",)
    plan: Plan
    proposals: Mapping[int, Proposal]
    gains: Sequence[Gain]  # one for each share


class Stepped(Message, frozen=True):
    to = ("drafter", "scheduler")
    plan: Plan
    proposals: Mapping[int, Proposal]
    gains: Sequence[Gain]
    rulings: Mapping[int, Ruling | Deferred]
    seconds: float


class Failed(Message, frozen=True):
    """In place of the step, which must come back or the scheduler would wait for ever."""

    to = ("scheduler",)
    actor: Actor
    error: BaseException


class Report(Message, frozen=True):
    to = ("intake", "pressure", "metrics")
    load: Load
    tally: Tally  # since the last report
    step_seconds: float | None  # if a step has come back


class Advice(Message, frozen=True):
    to = ("scheduler", "metrics")
    level: KvCacheLevel
    pressure_ewma: float = 0.0
    samples: int = 0
    upgrades: int = 0
    downgrades: int = 0


class Ended(Message, frozen=True):
    to = ("metrics",)
    outcome: Outcome
    rates: RequestRates | None = None  # None if it was never admitted
