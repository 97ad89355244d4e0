"""What a model's files say of it, and the memory that it would need. No matrix is read."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from shohin.actors.worker import run_apart
from shohin.api.engine import Device
from shohin.kernels.backend import Backend, no_progress
from shohin.models import Model, load_model
from shohin.models.checkpoint import Tensor
from shohin.retrieval.runner import read_encoder
from shohin.retrieval.settings import EncoderSettings
from shohin.runtime.gap import markers_of
from shohin.runtime.language import Language
from shohin.runtime.logs import get_log
from shohin.runtime.settings import EngineSettings
from shohin.runtime.sizing import Capacity, choose_backend, choose_capacity
from shohin.sampling import Profiles

log = get_log(__name__)

Ability = Literal["complete", "chat", "think", "fill", "see", "embed", "rerank"]

_USEFUL_CONTEXT = 8192  # other models are unloaded sooner than leave less room than this for KV
_THREAD = "shohin-catalog"
_ALL_FREE = -(1 << 60)  # as the bytes that are promised to others


@dataclass(frozen=True)
class Facts:
    architecture: str
    parameters: int
    format: str  # that of most of its weights
    weight_bytes: int
    width: int  # of its hidden states, or of its vectors
    context_length: int
    abilities: frozenset[Ability]
    backend: Backend  # the one that would run it, given room
    least_bytes: int  # it cannot load in less
    wanted_bytes: int
    template: str = ""
    profiles: Profiles = field(default_factory=Profiles)


def abilities_of(language: Language) -> frozenset[Ability]:
    can: dict[Ability, object] = {
        "complete": True,
        "chat": language.template,
        "think": language.think_close is not None,
        "fill": markers_of(language),
        "see": language.picture_pixels,
    }
    return frozenset(ability for ability, has in can.items() if has)


async def language_facts(settings: EngineSettings, device: Device) -> Facts:
    load = partial(load_model, quantize=settings.quantize, notify=_in_silence)
    model = await run_apart(_THREAD, partial(load, settings.model, **settings.model_parts))
    has_draft = settings.draft is not None and settings.speculation != "off"
    models = (
        [model, await run_apart(_THREAD, partial(load, settings.draft, picture_tokens=0))]
        if has_draft
        else [model]
    )
    with device.visit() as worker:
        backend, capacity = await worker.run(_size, settings, device, *models)
    context = settings.context_length or min(capacity.context, _USEFUL_CONTEXT)
    shapes = filter(
        None, [*(each.network.kv_shape for each in models), capacity.head and capacity.head.kv_shape]
    )
    kv_bytes = settings.kv_bytes or sum(shape.sequence_bytes(context) for shape in shapes)
    language, described = Language.of(model), model.describe()
    return Facts(
        architecture=described["architecture"],
        parameters=described["parameters"],
        format=_main_format(model.checkpoint.tensors.values()),
        weight_bytes=model.weight_bytes,
        width=described["hidden_size"],
        context_length=capacity.context,
        abilities=abilities_of(language),
        backend=backend,
        least_bytes=sum(capacity.footprint)
        + (kv_bytes if settings.kv_memory or settings.context_length else 0),
        wanted_bytes=sum(capacity.footprint) + capacity.vision_bytes + kv_bytes,
        template=model.template.source if model.template else "",
        profiles=model.profiles,
    )


async def encoder_facts(settings: EncoderSettings, device: Device) -> Facts:
    with device.visit() as worker:
        backend = await worker.run(device.backend, settings.backend, log.info)
    model, context, needed = await run_apart(
        _THREAD, read_encoder, settings, backend, no_progress, _in_silence
    )
    described = model.describe()
    return Facts(
        architecture=described["architecture"],
        parameters=described["parameters"],
        format=_main_format(model.tensors.values()),
        weight_bytes=model.weight_bytes,
        width=model.dimensions,
        context_length=context,
        abilities=frozenset([model.task]),
        backend=backend,
        least_bytes=needed,
        wanted_bytes=needed,
    )


def _size(
    settings: EngineSettings, device: Device, model: Model, draft: Model | None = None
) -> tuple[Backend, Capacity]:
    device.backend(settings.backend, log.info)  # opening one may have something to say, and says it once
    backend = choose_backend(device, settings, _in_silence, model, draft, alone=True)
    return backend, choose_capacity(settings, model, backend, draft, _ALL_FREE)


def _main_format(tensors: Iterable[Tensor]) -> str:
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        sizes[tensor.format] += tensor.weight.rows * tensor.weight.columns
    return sizes.most_common(1)[0][0]


def _in_silence(notice: str) -> None:
    """Loading the model will say it."""
