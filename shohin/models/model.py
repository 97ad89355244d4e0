"""Loading a model: its network, tokenizer and chat template."""

import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shohin import host
from shohin.errors import ModelError, SettingsError
from shohin.kernels.backend import Network, Progress, no_progress
from shohin.kernels.formats import FORMATS, Format
from shohin.models.architectures import assemble, assemble_head
from shohin.models.checkpoint import Checkpoint, Notify, Tensor, report_faulty_head, stays_in_floats
from shohin.models.contents import Contents, contents_check, read_contents
from shohin.models.decoder import Decoder
from shohin.models.draft_head import DraftHead
from shohin.models.files import read_text, reading
from shohin.models.sources import Source, find_mmproj, find_model, find_projector, find_tokenizer, model_name
from shohin.models.template import ChatTemplate, compiled
from shohin.models.tokenizer import Tokenizer
from shohin.models.vision import Vision, read_vision
from shohin.models.vocabulary import Vocabulary
from shohin.sampling import Profiles

DEFAULT_MODEL = "prism-ml/Ternary-Bonsai-1.7B-gguf"
FALLBACK_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_QUANTIZERS = {"q8_0": FORMATS["Q8_0"]}
_ENDINGS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "</s>"),
    # What follows a filled-in middle: padding, or the next file or repository.
    *("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<fim_pad>", "<fim-pad>", "<file_sep>", "<repo_name>"),
    *("<|file_separator|>", "<EOT>", "▁<EOT>"),
)


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    path: Path
    checkpoint: Checkpoint
    network: Network
    context_length: int
    tokenizer: Tokenizer
    template: ChatTemplate | None
    stop_tokens: frozenset[int]
    weight_bytes: int
    profiles: Profiles = field(default_factory=Profiles)
    vision: Vision | None = None
    draft_head: DraftHead | None = None

    @property
    def tensors(self) -> list[Tensor]:
        """With those of its draft head and its vision."""
        parts = (
            self.checkpoint.tensors,
            self.checkpoint.head_tensors,
            self.vision.tensors if self.vision else {},
        )
        return [tensor for part in parts for tensor in part.values()]

    def describe(self) -> dict[str, Any]:
        """Facts for people, as JSON values."""
        config, tensors = self.checkpoint.config, self.checkpoint.tensors
        parameters = sum(tensor.weight.rows * tensor.weight.columns for tensor in tensors.values())
        scaling = config.rope.rope_type
        return {
            "name": self.name,
            "path": str(self.path),
            "architecture": config.architecture,
            "parameters": parameters,
            "weight_bytes": self.weight_bytes,
            "bits_per_weight": round(8 * self.weight_bytes / parameters, 2),
            "formats": dict(Counter(tensor.format for tensor in tensors.values()).most_common()),
            "layers": config.layers,
            "recurrent_layers": len(config.recurrence.layers) if config.recurrence else 0,
            "hidden_size": config.hidden_size,
            "heads": config.heads,
            "kv_heads": config.kv_heads,
            "head_size": config.head_size,
            "vocab_size": self.tokenizer.vocab_size,
            "context_length": self.context_length,
            "rope_theta": config.rope.rope_theta,
            "rope_scaling": None if scaling == "default" else f"{scaling} x{config.rope.factor:g}",
            "rotated": self.checkpoint.is_rotated,
            "tied_head": "output.weight" not in tensors,
            "draft_head": self.draft_head is not None,
            "chat_template": self.template is not None,
            "vision": self.vision and str(self.vision.path),
            "stop_tokens": sorted(self.stop_tokens),
        }


def _tell_stderr(line: str) -> None:
    print(line, file=sys.stderr)


def load_model(
    source: Source | None,
    *,
    tokenizer: Source | None = None,
    chat_template: Source | None = None,
    quantize: str | None = None,
    mmproj: Source | None = None,
    picture_tokens: int | None = None,
    progress: Progress = no_progress,
    notify: Notify = _tell_stderr,
) -> Model:
    """Open a GGUF file, a Hugging Face folder, a model's name or, for None, the default model.

    Everything is checked here, but matrices are read only when a back end loads the network.
    `notify` is told of each thing that was skipped or assumed. If `picture_tokens` is 0, it has no vision.
    """
    if quantize is not None and quantize.lower() not in _QUANTIZERS:
        raise SettingsError(f"cannot quantize to {quantize!r} at load; choose from {', '.join(_QUANTIZERS)}")
    replacement = None if chat_template is None else _read_template(Path(chat_template).expanduser())
    override = find_tokenizer(tokenizer, progress, notify)
    projector = None if mmproj is None else find_mmproj(mmproj, progress, notify)
    if source is None:
        source, quantize, path = find_default(quantize, progress, notify)
    else:
        path = find_model(
            source, progress, notify, contents_check(override), sees=mmproj is None and picture_tokens != 0
        )
    contents = read_contents(path, override, progress, notify)
    if quantize is not None:
        form = _QUANTIZERS[quantize.lower()]
        contents = contents._replace(checkpoint=_quantized(contents.checkpoint, form, notify))
    with reading(path):
        model = _build(model_name(source, path), path, contents, replacement, notify)
    if picture_tokens != 0 and (projector := projector or find_projector(source, path)):
        try:
            vision = read_vision(projector, model.checkpoint.config, model.tokenizer, picture_tokens)
            model = replace(model, vision=vision)
        except ModelError as error:
            if mmproj is not None:
                raise
            notify(f"The model will read only text, because of {error}")
    del contents
    host.release_free_memory()  # building a large tokenizer frees some 50 MB
    return model


def find_default(quantize: str | None, progress: Progress, notify: Notify) -> tuple[str, str | None, Path]:
    """Its hub id, what it is to be quantized to, and its path."""
    from shohin.models.hub.remote import HubRefusalError

    try:
        return DEFAULT_MODEL, quantize, find_model(DEFAULT_MODEL, progress, notify)
    except HubRefusalError as error:
        notify(f"{error}; starting {FALLBACK_MODEL} at Q8_0 instead")
    return FALLBACK_MODEL, "q8_0", find_model(FALLBACK_MODEL, progress, notify)


def _quantized(checkpoint: Checkpoint, form: Format, notify: Notify) -> Checkpoint:
    changed = {
        name: replace(tensor, format=form.name, weight=form.quantize(tensor.weight))
        for name, tensor in checkpoint.tensors.items()
        if not stays_in_floats(name, tensor)
        and tensor.weight.layout.bits >= 16
        and tensor.shape[1] % form.block_size == 0
    }
    if not changed:
        notify(f"The model is quantized already, so it is not quantized to {form.name}")
    return replace(checkpoint, tensors=checkpoint.tensors | changed)


def _build(name: str, path: Path, contents: Contents, replacement: str | None, notify: Notify) -> Model:
    checkpoint, vocabulary = contents.checkpoint, contents.vocabulary
    network = assemble(checkpoint)
    tokenizer = Tokenizer(vocabulary, network.vocab_size)
    own = template = _chat_template(
        vocabulary, tokenizer, notify if replacement is None else lambda line: None
    )
    if replacement is not None:
        template = ChatTemplate({"default": replacement}, tokenizer, vocabulary.named_tokens)
    endings = [tokenizer.added_tokens[text].id for text in _ENDINGS if text in tokenizer.added_tokens]
    stops = {*vocabulary.stop_tokens, *endings, *(each.end_of_turn() for each in {own, template} if each)}
    context, window = checkpoint.config.context_length, checkpoint.config.sliding_window
    if window is not None and window < context:  # within its window, such attention is the ordinary kind
        notify(f"The context is held to {window} tokens, the model's sliding attention window")
        context = window
    return Model(
        name=name,
        path=path,
        checkpoint=checkpoint,
        network=network,
        context_length=context,
        tokenizer=tokenizer,
        template=template,
        stop_tokens=frozenset(t for t in stops if t is not None and 0 <= t < network.vocab_size),
        profiles=contents.profiles(name),
        weight_bytes=sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
        draft_head=_draft_head(checkpoint, network, notify),
    )


def _draft_head(checkpoint: Checkpoint, network: Decoder, notify: Notify) -> DraftHead | None:
    try:
        return assemble_head(checkpoint, network) if checkpoint.head_tensors else None
    except ModelError as error:
        report_faulty_head(error, notify)
        return None


def _read_template(path: Path) -> str:
    """It is checked first, so that a mistake in it does not wait for a download."""
    source = read_text(path)
    with reading(path):
        if "messages" not in source or path.suffix.lower() == ".json":
            raise ModelError("this is not a chat template, which is Jinja text that renders `messages`")
        compiled(source)
    return source


def _chat_template(vocabulary: Vocabulary, tokenizer: Tokenizer, notify: Notify) -> ChatTemplate | None:
    if not vocabulary.templates.get("default"):
        return None
    try:
        return ChatTemplate(vocabulary.templates, tokenizer, vocabulary.named_tokens)
    except ModelError as error:
        notify(f"Only plain completion will work, because {error}")
        return None
