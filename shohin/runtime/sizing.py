"""How much an engine takes on, given its settings, its model and its device."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shohin.errors import BackendError, SettingsError
from shohin.kernels.backend import Backend, Footprint
from shohin.kernels.batch import Limits
from shohin.kernels.kv import PAGE_TOKENS, KvShape, pages_for
from shohin.kernels.resources import Resources
from shohin.models import Model
from shohin.models.draft_head import DraftHead
from shohin.runtime.allocator import with_working_room
from shohin.runtime.checkpoints import MOST_ON_A_CHAIN
from shohin.runtime.settings import EngineSettings

SCORING_DRAWS = 32  # prompt tokens scored in a step; each needs a row of logits
DRAFT_TOKENS = 96  # drafted in a step, for all sequences together; so does each of these
_USEFUL_CONTEXT = 16384  # for whose pages steps shrink
_SHORTEST_STEP = 256
_HEAD_STEP, _HEAD_SEQUENCES = 256, 8  # a draft head takes more in several steps, so its buffers stay small


class HeadUse(NamedTuple):
    kv_shape: KvShape
    has_likely: bool  # whether there is room for its copies of the likely tokens' rows


@dataclass(frozen=True)
class Capacity:
    context: int
    sequences: int
    step_tokens: int
    streaming_step_tokens: int
    kv_bytes: int
    kv_shape: KvShape
    drafted: int = 0  # tokens in a step
    footprint: Footprint = field(default=Footprint(0, 0))  # of the target, and any draft model or head
    vision_bytes: int = 0  # set aside for a vision tower, if that leaves a useful context
    head: HeadUse | None = None  # if the model's draft head is used
    scored: int = SCORING_DRAWS  # prompt tokens in a step

    @property
    def limits(self) -> Limits:
        tokens = max(self.step_tokens, max(self.streaming_step_tokens, self.drafted) + self.sequences)
        draws = min(tokens, self.sequences + max(self.scored, self.drafted))
        return Limits(
            tokens, self.sequences, draws, self.context, with_working_room(self.kv_bytes, self.kv_shape)
        )

    def for_draft(self, draft: Model) -> "Capacity":
        shape, context = draft.network.kv_shape, min(self.context, draft.context_length)
        return replace(self, context=context, kv_bytes=self._as_many_pages(shape), kv_shape=shape, drafted=0)

    def head_of(self, model: Model) -> DraftHead | None:
        """As much of its draft head as is used."""
        if not (self.head and model.draft_head):
            return None
        return model.draft_head if self.head.has_likely else replace(model.draft_head, likely=None)

    def for_head(self) -> "Capacity":
        assert self.head is not None
        shape, sequences = self.head.kv_shape, min(self.sequences, _HEAD_SEQUENCES)
        return Capacity(self.context, sequences, _HEAD_STEP, 0, self._as_many_pages(shape), shape, scored=0)

    def _as_many_pages(self, shape: KvShape) -> int:
        """A draft model or head gets as many as the target has at F16."""
        return self.kv_bytes // self.kv_shape.page_bytes * shape.page_bytes


def choose_backend(
    resources: Resources,
    settings: EngineSettings,
    notify: Callable[[str], None],
    model: Model,
    draft: Model | None = None,
    *,
    alone: bool = False,
) -> Backend:
    """Under "auto", the CPU takes what a GPU has no room for, beside its other models or else `alone`."""
    backend = resources.backend(settings.backend, notify)
    if settings.backend == "auto" and backend.name != "cpu":
        promised = resources.promised(backend, alone=alone)
        try:
            with suppress(SettingsError):  # a size that was asked for is refused later, and not worked around
                choose_capacity(settings, model, backend, draft, promised)
        except BackendError as error:
            notify(f"Using the CPU, because {error}.")
            return resources.backend("cpu", notify)
    return backend


def choose_capacity(
    settings: EngineSettings, model: Model, backend: Backend, draft: Model | None = None, promised: int = 0
) -> Capacity:
    """The target's share. Its pool holds one whole context, so the oldest sequence can always go on.

    `promised` bytes of the device's memory look free, but belong to other models. A draft head only saves
    time, so it may take a fifth of a context that is short already, and its likely tokens none of it.
    """
    free = backend.free_memory() - promised
    plain = _fit(settings, model, backend, draft, None, free)
    if draft or not (plain.drafted and model.draft_head):
        return plain
    for has_likely, least_context in (True, plain.context), (False, plain.context * 4 // 5):
        with suppress(BackendError, SettingsError):
            head = HeadUse(model.draft_head.network.kv_shape, has_likely)
            drafting = _fit(settings, model, backend, None, head, free)
            if drafting.context >= min(least_context, _USEFUL_CONTEXT):
                return drafting
    return plain


def _fit(
    settings: EngineSettings,
    model: Model,
    backend: Backend,
    draft: Model | None,
    head: HeadUse | None,
    free: int,
) -> Capacity:
    context = settings.context_length or model.context_length
    if context > model.context_length:
        raise SettingsError(f"context_length: {context} is more than the model's {model.context_length}")

    shapes = [
        each
        for each in (model.network.kv_shape, draft and draft.network.kv_shape, head and head.kv_shape)
        if each
    ]
    page_bytes, slot_pages = sum(each.page_bytes for each in shapes), max(each.slot_pages for each in shapes)
    least_bytes, useful_bytes, context_bytes = (
        (slot_pages + pages_for(tokens)) * page_bytes
        for tokens in (1, settings.context_length or min(context, _USEFUL_CONTEXT), context)
    )
    room = free - (settings.kv_bytes or useful_bytes)
    capacity = _longest_steps(_with_each_step(settings, model, backend, draft, head, context), room)
    spare, beside = free - sum(capacity.footprint), _describe(capacity.footprint)
    if spare < least_bytes:
        raise BackendError(
            f"{model.name} needs {beside} and at least {_mib(least_bytes)} of KV cache, "
            f"but {_mib(free)} is free on the {backend.name} back end"
        )
    if model.vision and (needed := model.vision.bytes_needed) <= room - sum(capacity.footprint):
        capacity, free, spare = replace(capacity, vision_bytes=needed), free - needed, spare - needed
    if (kv_bytes := settings.kv_bytes) is None:
        share = backend.pool_share(spare, context_bytes)
        checkpoint_bytes = MOST_ON_A_CHAIN * slot_pages * page_bytes
        kv_bytes = min(max(share, least_bytes), settings.max_sequences * (context_bytes + checkpoint_bytes))
        if settings.context_length and context_bytes <= spare:
            kv_bytes = max(kv_bytes, context_bytes)
    elif kv_bytes > spare:
        raise SettingsError(
            f"kv_memory: {_mib(kv_bytes)} is more than the {_mib(spare)} that is free beside {beside}"
        )
    elif kv_bytes < least_bytes:
        state = f" and one sequence's recurrent state {slot_pages * page_bytes:,}" if slot_pages else ""
        raise SettingsError(
            f"kv_memory: {kv_bytes:,} bytes are too few; "
            f"one page of this model's KV cache takes {page_bytes:,}{state}"
        )

    pages = kv_bytes // page_bytes
    if settings.context_length and kv_bytes < context_bytes:
        raise SettingsError(
            f"context_length: {context} tokens need {_mib(context_bytes)} of KV memory, "
            f"but there is {_mib(kv_bytes)}"
        )
    capacity = replace(
        capacity,
        context=min(context, (pages - slot_pages) * PAGE_TOKENS),
        kv_bytes=pages * model.network.kv_shape.page_bytes,
    )
    # On MLX each slot that runs takes memory beside the pool. All seldom run, so the footprint counts one.
    while slot_pages and capacity.sequences > 1:
        if sum(_footprint(capacity, model, backend, draft)) + kv_bytes <= free:
            break
        capacity = replace(capacity, sequences=capacity.sequences // 2)
    return capacity


def _with_each_step(
    settings: EngineSettings,
    model: Model,
    backend: Backend,
    draft: Model | None,
    head: HeadUse | None,
    context: int,
) -> Iterator[Capacity]:
    """With no pool yet, and steps that halve unless the settings fix them."""
    step_tokens = settings.step_tokens or backend.step_tokens
    while True:
        capacity = Capacity(
            context=context,
            sequences=settings.max_sequences,
            step_tokens=step_tokens,
            streaming_step_tokens=settings.streaming_step_tokens or max(1, step_tokens // 4),
            kv_bytes=0,
            kv_shape=model.network.kv_shape,
            drafted=0 if settings.speculation == "off" else DRAFT_TOKENS,
            head=head,
        )
        yield replace(capacity, footprint=_footprint(capacity, model, backend, draft))
        step_tokens //= 2
        if settings.step_tokens or step_tokens < _SHORTEST_STEP:
            return


def _footprint(capacity: Capacity, model: Model, backend: Backend, draft: Model | None) -> Footprint:
    head = capacity.head_of(model)
    parts = [backend.footprint(head.target if head else model.network, capacity.limits, model.weight_bytes)]
    if draft:
        parts.append(backend.footprint(draft.network, capacity.for_draft(draft).limits, draft.weight_bytes))
    if head:
        limits = capacity.for_head().limits
        parts.append(backend.footprint(head.network, limits, head.weight_bytes, head.target))
        if head.likely:
            parts.append(backend.footprint(head.likely, limits, head.likely_bytes, head.network))
    return Footprint(*map(sum, zip(*parts, strict=True)))


def _longest_steps(choices: Iterator[Capacity], room: int) -> Capacity:
    """The first whose footprint fits the room, or else the first of the smallest."""
    tried = []
    for capacity in choices:
        if sum(capacity.footprint) <= room:
            return capacity
        tried.append(capacity)
    return min(tried, key=lambda each: sum(each.footprint))


def _describe(footprint: Footprint) -> str:
    weights = f"{_mib(footprint.weights)} of weights"
    return f"{weights} with {_mib(footprint.buffers)} of buffers" if footprint.buffers else weights


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
