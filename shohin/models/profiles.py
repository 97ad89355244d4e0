"""How a model's makers meant it to be sampled: by its own files, or else by what they published."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from shohin.models.checkpoint import Checkpoint, Notify
from shohin.models.files import read_json
from shohin.sampling import Profile, Profiles, SamplingOptions

GENERATION_FILE = "generation_config.json"

_GGUF_KEYS = {  # llama.cpp reads all but the last two
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "repeat_last_n": "general.sampling.penalty_last_n",
    "presence_penalty": "general.sampling.penalty_present",
    "frequency_penalty": "general.sampling.penalty_freq",
}

# With a size, since the word alone may be in any model's name.
_BONSAI_NAME = re.compile(r"bonsai(?:[-_ ]?(2(?:\.5)?))?[-_ :][\d.]+b(?![a-z])", re.IGNORECASE)
_BONSAI_VOCAB_SIZES = {"qwen3": 151669, "qwen35": 248320}
_LAYERS_OF_27B = 64
_DENSE = {"temperature": 0.5, "top_k": 20, "top_p": 0.85}
_FIRST_27B = {"temperature": 0.7, "top_k": 20, "top_p": 0.95}
_THINKING = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "min_p": 0.0}
_NOT_THINKING = _THINKING | {"temperature": 0.7, "top_p": 0.8, "presence_penalty": 1.5, "repeat_last_n": 64}


def gguf_profile(metadata: Mapping[str, Any], notify: Notify) -> Profile:
    values = {name: metadata.get(key) for name, key in _GGUF_KEYS.items()}
    # 0.95 is not a float32, and comes back as 0.949999988.
    return _checked({k: float(f"{v:.6g}") if isinstance(v, float) else v for k, v in values.items()}, notify)


def folder_profile(folder: Path, notify: Notify) -> Profile:
    path = folder / GENERATION_FILE
    values = read_json(path, dict[str, Any]) if path.exists() else {}
    if values.get("do_sample") is False:
        values["temperature"] = 0
    return _checked(values, notify)


def profile_metadata(profile: Profile) -> dict[str, Any]:
    return {_GGUF_KEYS[name]: value for name, value in profile.items()}


def choose_profiles(own: Profile, checkpoint: Checkpoint, names: Iterable[str]) -> Profiles:
    """`own` is what the model's files say, and `names` are all that it goes by."""
    published = _published(checkpoint, names)
    # A file has room for one profile. What only repeats the one for thinking says nothing of the other.
    changes = {name: value for name, value in own.items() if value != published.thinking.get(name)}
    return Profiles({**published.thinking, **changes}, {**published.otherwise, **changes})


def _checked(values: Mapping[str, Any], notify: Notify) -> Profile:
    profile: dict[str, float] = {}
    for name in SamplingOptions.__struct_fields__:
        try:
            profile |= msgspec.convert({name: values.get(name)}, SamplingOptions, strict=False).profile
        except msgspec.ValidationError:
            notify(f"The model's own {name}, {values[name]!r:.40}, is not valid and is ignored")
    return profile


def _published(checkpoint: Checkpoint, names: Iterable[str]) -> Profiles:
    """A Bonsai model is known by a name, or else by an embedding of its size, low-bit or rotated."""
    config, embedding = checkpoint.config, checkpoint.tensors["token_embd.weight"].weight
    generations = [match[1] or "1" for name in names for match in _BONSAI_NAME.finditer(name)]
    is_low_bit = embedding.layout.bits <= 2 and not embedding.layout.has_offsets
    vocab_size = _BONSAI_VOCAB_SIZES.get(config.architecture)
    has_the_shape = embedding.rows == vocab_size and (is_low_bit or checkpoint.is_rotated)
    if vocab_size is None or not (generations or has_the_shape):
        return Profiles()
    if config.architecture == "qwen3":
        return Profiles(_DENSE, _DENSE)
    generation = max([*generations, "2" if checkpoint.is_rotated else "1"])
    if config.layers < _LAYERS_OF_27B:
        return Profiles(_THINKING | {"presence_penalty": 1.0, "repeat_last_n": 64}, _NOT_THINKING)
    if generation == "1":
        return Profiles(_FIRST_27B, _FIRST_27B)
    return Profiles(_THINKING | {"min_p": 0.05 if generation == "2" else 0.0}, _NOT_THINKING)
