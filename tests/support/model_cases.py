"""The inputs that tests/golden/make_model_goldens.py gives the oracles and the tests give Shohin."""

import json
from pathlib import Path

import numpy as np

from shohin.kernels.batch import Draw, Limits, Sampler, Span
from shohin.kernels.formats import FORMATS
from shohin.models.gguf.writer import TensorSource
from tests.support.backends import open_for_test
from tests.support.model_files import CONTROL, END_OF_TEXT, tiny_tokenizer, write_tiny_folder

GOLDEN = Path(__file__).parent.parent / "golden"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [(37 * position + 11) % 256 for position in range(70)]
DRAWS = 3  # the last positions, whose logits are compared
SMOLLM2_STRIDE = 64  # only every so many of its logits are kept
# The relative errors that these account for.
HALF_PRECISION_KV = 2e-3
INT8_ACTIVATIONS = 4e-2  # llama.cpp has them for quantized weights, and so has the CPU back end

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FOLDERS = {
    "llama3": {"architecture": "llama", "config": {"rope_scaling": _LLAMA3_ROPE}},
    "linear": {"architecture": "llama", "config": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}},
    "dynamic": {"architecture": "llama", "config": {"rope_scaling": {"type": "dynamic", "factor": 2.0}}},
    "qwen2": {"architecture": "qwen2", "tied": True, "shards": 3},
    "qwen3": {"architecture": "qwen3", "yarn": True, "head_size": 64, "context_length": 256},
}

# What is changed in a config.json of 30 layers and 64 heads, which otherwise leaves all it can to defaults.
_SLIDING = {"use_sliding_window": True, "sliding_window": 100}
CONFIGS = {
    **{kind: {"model_type": kind} for kind in ("llama", "mistral", "qwen2", "qwen3")},
    "llama has no window": {"model_type": "llama", **_SLIDING},
    "mistral nulls": {"model_type": "mistral", "sliding_window": None, "head_dim": None},
    "qwen2 nulls": {"model_type": "qwen2", "num_key_value_heads": None},
    "qwen2 default window": {"model_type": "qwen2", "use_sliding_window": True},
    "qwen2 unused window": {"model_type": "qwen2", "sliding_window": 100, "max_window_layers": 0},
    "qwen3 last layer slides": {"model_type": "qwen3", **_SLIDING, "max_window_layers": 29},
    "qwen3 no layer slides": {"model_type": "qwen3", **_SLIDING, "max_window_layers": 30},
    "qwen3 listed layers": {"model_type": "qwen3", **_SLIDING, "layer_types": ["full_attention"] * 30},
}


def write_config(folder, case):
    sizes = {"num_hidden_layers": 30, "hidden_size": 1024, "num_attention_heads": 64}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(sizes | CONFIGS[case]))
    return folder


# Whether tokenizer.json's post-processor adds a BOS, and what tokenizer_config.json says of that.
BOS_CASES = {f"{adds} {says}": (adds, says) for adds in (False, True) for says in (False, True)}


def write_bos_folder(folder, case):
    adds, says = BOS_CASES[case]
    bos, text = {"SpecialToken": {"id": CONTROL[0], "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    special = {CONTROL[0]: {"id": CONTROL[0], "ids": [END_OF_TEXT], "tokens": CONTROL[:1]}}
    adder = {"type": "TemplateProcessing", "single": [bos, text], "pair": [text], "special_tokens": special}
    write_tiny_folder(folder, layers=1)
    pipeline = tiny_tokenizer() | {"post_processor": adder if adds else None}
    (folder / "tokenizer.json").write_text(json.dumps(pipeline))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": CONTROL[0], "add_bos_token": says})
    )
    return folder


def _with_divisors_and_biases(tensors):
    sizes = {
        "rope_freqs.weight": 16,
        "blk.0.attn_q.bias": 128,
        "blk.0.attn_k.bias": 64,
        "blk.0.attn_v.bias": 64,
    }
    values = {name: np.linspace(0.1, 2, size, dtype=np.float32) for name, size in sizes.items()}
    return tensors + [TensorSource.from_floats(name, each, FORMATS["F32"]) for name, each in values.items()]


_BONSAI = {"tied": True, "yarn": True, "context_length": 256, "head_size": 64}
GGUFS = {
    "q1_0": {"format": "Q1_0", **_BONSAI},
    "q2_0": {"format": "Q2_0", **_BONSAI},
    "llama": {"architecture": "llama", "edit": _with_divisors_and_biases},
}

TEXTS = [
    "Hello, world! It's 2026; I'LL pay $1234567.89, won't I?",
    "小品盆栽は手のひらに載る。 Привет, мир! مرحبا بالعالم नमस्ते दुनिया สวัสดี 안녕하세요",
    "def add(a, b):\r\n\treturn a+b  # sum\n\n\n    print(f'{x!r:>10}')   \n",
    "👩‍👩‍👧 🇯🇵 👍🏽 ½ x² cafe\u0301 café \u00a0\u200b",
    "  leading and trailing  12  ",
]
TEMPLATE = """\
{% for tool in tools or [] %}
    {{ tool | tojson }} {{ tool.function | tojson(indent=1) }}
{% endfor %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
<|im_start|>{{ message.role }}
    {% generation %}{{ message.content | trim }}{% endgeneration %}
    {% for call in message.tool_calls %}<tool_call>{{ call.function.arguments | tojson }}{% endfor %}
<|im_end|>
{% endfor %}
{{ strftime_now('%%') ~ eos_token ~ add_generation_prompt }}
"""
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<b>'天気'</b> & more"}}]
CALL = {"function": {"name": "weather", "arguments": {"z": "東京", "a": 1}}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " hello the a < b <"},
    {"role": "assistant", "content": "<think>hm</think>ok", "tool_calls": [CALL]},
    {"role": "tool", "content": TEXTS[1]},
]

PERPLEXITY_CASES = {"plain": {}, "bos": {"metadata": {"tokenizer.ggml.add_bos_token": True}}}
PERPLEXITY_TEXT = f"{TEXTS[0]} <|im_end|>\n{TEXTS[1]}" * 3
PERPLEXITY_CHUNK = 160


def logits_of(model, backend="reference"):
    network = getattr(model, "network", model)
    kv, length = network.kv_shape, len(PROMPT)
    limits = Limits(tokens=length, spans=1, draws=DRAWS, context=length, kv_bytes=kv.sequence_bytes(length))
    executor = open_for_test(backend).load(network, limits)
    try:
        executor.run([Span.alone(kv, PROMPT, 0, [Draw(Sampler())] * DRAWS)])
        return np.array([executor.logits(draw).copy() for draw in range(DRAWS)])
    finally:
        executor.close()


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
