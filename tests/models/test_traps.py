"""Each known way to misread a language model, put back: the comparison with an oracle must then fail."""

from dataclasses import replace

import numpy as np
import pytest

from shohin.errors import ModelError
from shohin.kernels import trits
from shohin.kernels.formats import FORMATS
from shohin.kernels.layers import Attention, DeltaNet, Rope
from shohin.kernels.reference import delta
from shohin.kernels.rotation import Rotation
from shohin.kernels.weights import dequantize
from shohin.models import load_model
from shohin.models.architectures import assemble
from shohin.models.gguf import checkpoint as gguf_checkpoint
from shohin.models.gguf import order, tensor_types
from shohin.models.huggingface import qwen35
from shohin.models.matrices import take_rows, transposing
from tests.support import hybrid_cases, model_cases
from tests.support.hybrid_files import write_hybrid_folder, write_hybrid_pack, write_tiny_hybrid
from tests.support.model_cases import GOLDEN, HALF_PRECISION_KV, INT8_ACTIVATIONS, logits_of, relative_error
from tests.support.model_files import write_tiny_model

LOGITS = {**np.load(GOLDEN / "hybrid_logits.npz"), **np.load(GOLDEN / "model_logits.npz")}


def dense(case, **more):
    return (
        lambda path: write_tiny_model(path, **model_cases.GGUFS[case] | more),
        f"llama.cpp {case}",
        INT8_ACTIVATIONS,
    )


def hybrid(write, name, **more):
    return (
        lambda path: write(path, **hybrid_cases.MODELS[name] | more),
        f"transformers {name}",
        HALF_PRECISION_KV,
    )


def under_type_42(tensors):
    return [replace(t, type_id=42) if t.format.layout.block else t for t in tensors]


# How each is written, what it is compared with, and how closely.
CASES = {
    "llama": dense("llama"),
    "q1_0": dense("q1_0"),
    "q2_0": dense("q2_0"),
    "gguf": hybrid(write_tiny_hybrid, "rotated"),
    "tied": hybrid(write_tiny_hybrid, "rotated tied"),
    "tiled": hybrid(write_tiny_hybrid, "rotated tiled"),
    "unrotated": hybrid(write_tiny_hybrid, "ternary"),
    "merged": hybrid(write_tiny_hybrid, "ternary", edit=hybrid_cases.merged),
    "irregular": hybrid(write_tiny_hybrid, "irregular"),
    "faint": hybrid(write_tiny_hybrid, "faint"),
    "mtp": hybrid(write_tiny_hybrid, "rotated", **hybrid_cases.GGUFS["mtp"][1]),
    "trits": hybrid(write_tiny_hybrid, "rotated", format="PTQ1_0"),
    "legacy": hybrid(write_tiny_hybrid, "rotated", format="Q2_0_G128", edit=under_type_42),
    "scale last": hybrid(write_tiny_hybrid, "rotated", format="TQ2_0_G128"),
    "folder": hybrid(write_hybrid_folder, "ternary"),
    "pack": hybrid(write_hybrid_pack, "rotated"),
    "1-bit pack": hybrid(write_hybrid_pack, "binary tied"),
}

# A trap is put back in the readers, in the checkpoint that they give, or in the layers made of that.


def patched(owner, name, wrong):
    def install(monkeypatch):
        right = getattr(owner, name)
        monkeypatch.setattr(owner, name, (lambda *given: wrong(right, *given)) if callable(wrong) else wrong)

    return {"install": install}


def type_42_as(name):
    return patched(tensor_types, "_TERNARY_READINGS", [FORMATS[name]])


def tensors(endings, change):
    def misread(checkpoint):
        changed = {name: change(each) for name, each in checkpoint.tensors.items() if name.endswith(endings)}
        assert changed
        return replace(checkpoint, tensors=checkpoint.tensors | changed)

    return {"misread": misread}


def floats(endings, change):
    return tensors(endings, lambda t: t.holding(change(t.weight.to_floats().reshape(t.shape))))


def rows(endings, reorder):
    return tensors(endings, lambda t: replace(t, weight=take_rows(t.weight, reorder(t.weight.rows))))


def stored(endings, change):
    """`change` takes a matrix's stored values and its rotation, and gives the matrix that is used."""

    def rebuild(tensor):
        weight = tensor.weight
        return tensor.holding(change(dequantize(weight.layout, weight.read(0, weight.rows)), weight.rotation))

    return tensors(endings, rebuild)


def hadamard(values, block):
    return Rotation(block, np.ones(values.shape[1], np.float32)).apply(values)


def configured(change):
    return {"misread": lambda each: replace(each, config=replace(each.config, **change(each.config)))}


def tiling(layers):
    return configured(lambda config: {"recurrence": replace(config.recurrence, tiled=frozenset(layers))})


def mixers(kind, change):
    def alter(block):
        is_kind = isinstance(block.mixer, kind)
        return replace(block, mixer=replace(block.mixer, **change(block.mixer))) if is_kind else block

    return {"alter": lambda network: replace(network, blocks=tuple(map(alter, network.blocks)))}


def left_tiled(module):
    return patched(
        order, "_file_rows", lambda f, name, *rest: None if module in name.split(".") else f(name, *rest)
    )


def without_rotation(checkpoint):
    plain = {k: replace(t, weight=replace(t.weight, rotation=None)) for k, t in checkpoint.tensors.items()}
    return replace(checkpoint, tensors=plain)


def with_plain_tied_head(network):
    return replace(network, head=replace(network.head, weights=(replace(network.embedding, rotation=None),)))


def with_rotated_gates(checkpoint):
    rotation = checkpoint.tensors["output.weight"].weight.rotation
    rotated = tensors(GATES, lambda t: replace(t, weight=replace(t.weight, rotation=rotation)))
    return rotated["misread"](checkpoint)


def trits_in_column_order(unpack, packed):
    return unpack(packed, [(1, 5)] * 24 + [(1, 4)] * 2)


def pairs_in_each(size, turned):
    head = np.concatenate([transposing(1, turned // 2, 2), np.arange(turned, size)])
    return lambda count: (np.arange(0, count, size)[:, None] + head).ravel()


GATES, QUERIES_AND_KEYS = ("ssm_alpha.weight", "ssm_beta.weight"), ("attn_q.weight", "attn_k.weight")
CENTRED = (
    "attn_norm.weight",
    "attention_norm.weight",
    "q_norm.weight",
    "k_norm.weight",
    "output_norm.weight",
)
VALUE_HEAD_MODULES = ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt", "ssm_conv1d")
TRAPS = {
    # Blocks and type ids
    "a set bit is negative": ("q1_0", floats("ffn_down.weight", np.negative)),
    "bits start at the top": ("q1_0", floats("ffn_up.weight", lambda w: w[:, np.arange(128) ^ 7])),
    "codes start at the top": ("q2_0", floats("ffn_up.weight", lambda w: w[:, np.arange(128) ^ 3])),
    "type 42 is always 64 wide": ("legacy", type_42_as("Q2_0")),
    "type 42 is always 128 wide": ("q2_0", type_42_as("Q2_0_G128")),
    "the scale always comes first": ("scale last", type_42_as("Q2_0_G128")),
    "the scale always comes last": ("legacy", type_42_as("TQ2_0_G128")),
    "a byte's trits are neighbours": ("trits", patched(trits, "unpack", trits_in_column_order)),
    "a 1-bit pack's scale is d": ("1-bit pack", floats("ffn_down.weight", lambda w: 2 * w)),
    # Dense models
    "llama's rows stay permuted": ("llama", patched(order, "_file_rows", lambda *_: None)),
    "llama's biases stay permuted": ("llama", left_tiled("bias")),
    "qwen's rows are permuted too": ("q2_0", rows(QUERIES_AND_KEYS, pairs_in_each(64, 64))),
    "a head is hidden / heads long": ("q2_0", configured(lambda _: {"head_size": 32, "rope_size": 32})),
    "KV heads are shared in turn": ("gguf", rows("attn_q.weight", lambda n: transposing(1, 2, 2, n // 4))),
    "rope_freqs multiplies": ("llama", floats("rope_freqs.weight", np.reciprocal)),
    "rope_freqs is ignored": ("llama", floats("rope_freqs.weight", np.ones_like)),
    "YaRN waits for a long prompt": (
        "q2_0",
        configured(lambda c: {"rope": type(c.rope)(256, rope_theta=c.rope.rope_theta)}),
    ),
    "YaRN leaves the magnitude": (
        "irregular",
        mixers(Attention, lambda m: {"rope": Rope(m.rope.frequencies)}),
    ),
    # qwen35's files
    "the list of layers is ignored": (
        "irregular",
        patched(gguf_checkpoint, "recurrent_layers", lambda f, n, _, every: f(n, None, every)),
    ),
    "an interval starts with attention": (
        "gguf",
        patched(
            gguf_checkpoint, "recurrent_layers", lambda f, n, _, every: f(n, [i % every for i in range(n)], 0)
        ),
    ),
    "the draft block is a layer": (
        "mtp",
        patched(gguf_checkpoint._Keys, "layers", property(lambda keys: keys.block_count)),
    ),
    "alpha comes first when merged": (
        "merged",
        patched(gguf_checkpoint, "split_rows", lambda f, w, a, b: f(w, a, b)[:: -1 if a == b else 1]),
    ),
    "GGUF's norms get 1 more": ("gguf", floats(CENTRED, lambda gain: gain + 1)),
    "a folder's norms get no 1": ("folder", floats(CENTRED, lambda gain: gain - 1)),
    "a folder's head norms get no 1": (
        "folder",
        floats(("q_norm.weight", "k_norm.weight"), lambda gain: gain - 1),
    ),
    "a folder's ssm_norm gets 1": ("folder", floats("ssm_norm.weight", lambda gain: gain + 1)),
    "a pack's norms get 1 more": ("pack", floats(CENTRED, lambda gain: gain + 1)),
    "a pack is read as it lies": ("pack", patched(qwen35, "as_in_gguf", lambda _, given: given)),
    "GGUF's ssm_a is A_log": ("gguf", floats("ssm_a", lambda rates: -np.exp(rates))),
    "a pack's A_log is the rate": ("pack", floats("ssm_a", lambda rates: np.log(-rates))),
    "GGUF's value heads are grouped": ("unrotated", tiling([])),
    "a folder's value heads are tiled": ("folder", tiling([0])),
    "a pack's value heads are tiled": ("pack", tiling([0, 2])),
    **{f"{module} stays tiled": ("gguf", left_tiled(module)) for module in VALUE_HEAD_MODULES},
    "heads move the other way": (
        "gguf",
        patched(order, "_tiled_places", lambda f, *given: np.argsort(f(*given))),
    ),
    # qwen35's arithmetic
    "all queries come before the gates": ("gguf", rows("attn_q.weight", lambda n: transposing(1, 2, 4, 64))),
    "the gate comes before its query": ("gguf", rows("attn_q.weight", lambda n: np.arange(n) ^ 64)),
    "attention has no gate": (
        "gguf",
        floats("attn_q.weight", lambda w: w * (np.arange(len(w))[:, None] & 64 == 0)),
    ),
    "rope turns the whole head": ("gguf", configured(lambda config: {"rope_size": config.head_size})),
    "frequencies go by the whole head": (
        "gguf",
        mixers(Attention, lambda m: {"rope": Rope(m.rope.frequencies**0.25)}),
    ),
    "rope turns adjacent pairs": ("gguf", rows(QUERIES_AND_KEYS, pairs_in_each(64, 16))),
    "scores are scaled by the rope's size": ("gguf", floats("q_norm.weight", lambda gain: 2 * gain)),
    "the first tap meets the token": ("gguf", mixers(DeltaNet, lambda m: {"taps": m.taps[:, ::-1]})),
    "decay has no bias": ("gguf", mixers(DeltaNet, lambda m: {"decay_biases": 0 * m.decay_biases})),
    "the state forgets after 20 tokens": (
        "gguf",
        mixers(DeltaNet, lambda m: {"decay_rates": np.minimum(m.decay_rates, -0.05)}),
    ),
    "the query is not scaled": (
        "faint",
        mixers(DeltaNet, lambda m: {"norm": replace(m.norm, epsilon=m.norm.epsilon / m.key_size)}),
    ),
    "the L2 norm has no epsilon": ("faint", patched(delta, "L2_EPSILON", 0)),
    "the L2 norm has the RMS epsilon": ("faint", patched(delta, "L2_EPSILON", 1e-3)),
    # Rotation
    "the rotation is ignored": ("gguf", {"misread": without_rotation}),
    "a pack's rotation is ignored": ("pack", {"misread": without_rotation}),
    "the signs are ignored": ("gguf", stored("ffn_up.weight", lambda w, r: hadamard(w, r.block))),
    "a matrix takes its signs last": ("gguf", stored("ffn_up.weight", lambda w, r: r.apply(w))),
    "an embedding takes its signs first": ("gguf", stored("token_embd.weight", lambda w, r: r.apply(w))),
    "an embedding is not turned back": ("gguf", stored("token_embd.weight", lambda w, r: w)),
    "the transform is not normalised": (
        "gguf",
        stored("ffn_down.weight", lambda w, r: r.undo(w) * r.block**0.5),
    ),
    "one block spans the width": ("gguf", stored("ffn_down.weight", lambda w, r: hadamard(w, 256) * r.signs)),
    "widths share the first signs": (
        "gguf",
        stored("ffn_down.weight", lambda w, r: hadamard(w, r.block) * np.roll(r.signs, 128)),
    ),
    "a tied head is not rotated": ("tied", {"alter": with_plain_tied_head}),
    "alpha and beta are rotated": ("gguf", {"misread": with_rotated_gates}),
    "gdn_v_grouped is ignored": ("gguf", patched(gguf_checkpoint, "GROUPED_KEY", "absent")),
    "gdn_v_grouped is assumed": ("tiled", patched(gguf_checkpoint, "GROUPED_KEY", "prism.hadamard.version")),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traps")
    return {case: write(folder / f"{case}.gguf") for case, (write, _, _) in CASES.items()}


def agrees(files, case, misread=lambda checkpoint: checkpoint, alter=lambda network: network):
    _, golden, limit = CASES[case]
    try:
        network = alter(assemble(misread(load_model(files[case], notify=lambda line: None).checkpoint)))
    except ModelError:
        return False
    return relative_error(logits_of(network), LOGITS[golden]) < limit


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_case_agrees_without_a_trap(files, case):
    assert agrees(files, case)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", TRAPS)
def test_a_trap_that_is_put_back_is_caught(files, monkeypatch, name):
    case, trap = TRAPS[name]
    trap = dict(trap)
    trap.pop("install", lambda _: None)(monkeypatch)
    assert not agrees(files, case, **trap)
