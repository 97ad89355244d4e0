"""`shohin bench`."""

import json
import random
from statistics import median
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from shohin.api.cli.flags import SERVING_ONLY, Omit
from shohin.api.cli.info import AsJson
from shohin.api.cli.terminal import show, show_table
from shohin.errors import SettingsError
from shohin.runtime.settings import EngineSettings

if TYPE_CHECKING:
    from shohin.api.sync import SyncEngine
    from shohin.models import Model

# They would skip the work being timed.
_SHORTCUTS = {"prefix_cache", "kv_disk", "kv_disk_limit", "speculation", "draft", "draft_tokens"}


class Speeds(msgspec.Struct):
    model: str
    device: str
    prompt_tokens: int
    decode_tokens: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    bytes_per_token: int
    bandwidth_bytes_per_second: float
    bandwidth_share: float


def bench(
    settings: Annotated[EngineSettings, Omit(SERVING_ONLY | _SHORTCUTS | {"chat_template"})],
    prompt_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The prompt's length.")] = 256,
    decode_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="Tokens after the first.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, metavar="N", help="Runs to take the median of.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Measure prefill, decode, and decode's share of the memory bandwidth."""
    from shohin.api.cli.session import open_sync
    from shohin.kernels.resources import Resources
    from shohin.models import load_model
    from shohin.runtime.sizing import choose_backend

    plain = msgspec.structs.replace(settings, prefix_cache=False, speculation="off")
    with open_sync(plain) as engine:
        if (needed := prompt_tokens + decode_tokens + 1) > engine.context_length:
            raise SettingsError(f"the run needs {needed} tokens; the context has {engine.context_length}")
        model = load_model(
            settings.model, **settings.model_parts, quantize=settings.quantize, notify=_said_already
        )
        prompt = random.Random(0).choices(range(model.network.vocab_size), k=prompt_tokens)
        _warm_up, *runs = [_time(engine, prompt, decode_tokens) for _ in range(1 + repeats)]
    prefill, decode = map(median, zip(*runs, strict=True))
    backend = choose_backend(Resources(settings.threads), plain, _said_already, model)
    bandwidth = backend.bandwidth()
    sizes, read = (prompt_tokens, decode_tokens), _bytes_per_token(model)
    share = read * decode / bandwidth
    speeds = Speeds(model.name, backend.description, *sizes, prefill, decode, read, bandwidth, share)
    if as_json:
        show(json.dumps(msgspec.structs.asdict(speeds), indent=2) + "\n")
    else:
        show_table(_rows(speeds))


def _said_already(line: str) -> None:
    """The engine has given the same notices."""


def _time(engine: "SyncEngine", prompt: list[int], decode_tokens: int) -> tuple[float, float]:
    """Tokens a second, in prefill and in decode."""
    metrics = engine.complete(prompt, max_tokens=1 + decode_tokens, temperature=0, ignore_eos=True).metrics
    return 1000 * len(prompt) / metrics.ttft_ms, metrics.tokens_per_second


def _bytes_per_token(model: "Model") -> int:
    """A step reads every weight but an untied embedding's, and both reads and writes any recurrent state."""
    tensors, slot = model.checkpoint.tensors, model.network.kv_shape.slot
    unread = tensors["token_embd.weight"].nbytes if "output.weight" in tensors else 0
    return model.weight_bytes - unread + 2 * slot.pieces * slot.committed_bytes


def _rows(speeds: Speeds) -> dict[str, str]:
    return {
        "model": speeds.model,
        "device": speeds.device,
        "prefill": f"{speeds.prefill_tokens_per_second:,.1f} tokens/s over {speeds.prompt_tokens} tokens",
        "decode": f"{speeds.decode_tokens_per_second:,.1f} tokens/s over {speeds.decode_tokens} tokens",
        "bandwidth": f"{speeds.bandwidth_share:.0%} of {speeds.bandwidth_bytes_per_second / 1e9:.1f} GB/s",
    }
