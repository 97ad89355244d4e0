"""qwen35 from every kind of file, against transformers, llama.cpp and mlx-vlm."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from shohin.errors import ModelError
from shohin.kernels.formats import FORMATS
from shohin.models import load_model
from shohin.models.export import convert_model
from shohin.models.gguf.reader import read_metadata
from shohin.models.validation import find_damage
from tests.support import hybrid_cases as cases
from tests.support.hybrid_files import write_hybrid_folder, write_hybrid_pack, write_tiny_hybrid
from tests.support.model_cases import GOLDEN, HALF_PRECISION_KV, logits_of, relative_error

LOGITS = dict(np.load(GOLDEN / "hybrid_logits.npz"))
# It costs hybrids more than dense models. Over 12 seeds: llama.cpp 0.020 to 0.047, the CPU 0.024 to 0.054.
INT8_ACTIVATIONS = 6e-2
HALF_PRECISION_OPERANDS = 4e-3  # as in the conformance tests

on_each_backend = pytest.mark.parametrize(
    "backend",
    [
        "reference",
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.cuda),
        pytest.param("mlx", marks=pytest.mark.mlx),
    ],
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def assert_agrees(model, backend, golden, *, theirs_rounds=False):
    is_packed = any(tensor.weight.layout.block for tensor in model.checkpoint.tensors.values())
    unrounded = HALF_PRECISION_OPERANDS if backend == "cuda" else HALF_PRECISION_KV
    limit = INT8_ACTIVATIONS if theirs_rounds or (is_packed and backend == "cpu") else unrounded
    assert relative_error(logits_of(model, backend), LOGITS[golden]) < limit


@on_each_backend
@pytest.mark.parametrize("case", cases.GGUFS)
def test_a_gguf_agrees_with_transformers_and_llama_cpp(path, case, backend):
    model, (name, options) = load_model(cases.write_case(path, case)), cases.GGUFS[case]
    assert_agrees(model, backend, f"transformers {name}")
    if case != "faint":  # llama.cpp gives the L2 norm the RMS norms' epsilon, which only here is not 1e-6
        assert_agrees(model, backend, f"llama.cpp {case}", theirs_rounds="format" in options)


def test_the_cpu_agrees_in_a_quick_run_too(path):
    assert_agrees(load_model(cases.write_case(path, "rotated tied q2_0")), "cpu", "transformers rotated tied")


def test_ptq1_0_has_each_trit_where_prismml_puts_it():
    """No oracle here reads the format, and a file that Shohin wrote would hide a wrong order."""
    runs = [(0, 16, 5), (16, 8, 5), (24, 2, 4)]  # the first byte, the bytes, and the trits in each
    places = [(first + m, n) for first, size, digits in runs for n in range(digits) for m in range(size)]
    codes = np.random.default_rng(0).bytes(26)
    block = np.frombuffer(codes + np.float16(0.5).tobytes(), np.uint8)[None]
    expected = [0.5 * ((codes[byte] * 3**digit % 256 * 3 >> 8) - 1) for byte, digit in places]
    assert FORMATS["PTQ1_0"].weight(1, 128, lambda *_: block).to_floats()[0].tolist() == expected


@pytest.mark.parametrize("name", ["Q2_0_G128", "PTQ1_0"])
def test_prismmls_own_formats_hold_the_same_model(path, name):
    model = load_model(write_tiny_hybrid(path, format=name))
    assert model.describe()["formats"].keys() == {name, "F32"}
    assert_agrees(model, "reference", "transformers rotated")


@pytest.mark.parametrize("name", cases.MODELS)
def test_a_folder_agrees_with_transformers(tmp_path, name):
    """A back end sees only the checkpoint, so GGUF files and packs test the CPU's."""
    model = load_model(write_hybrid_folder(tmp_path, **cases.MODELS[name]))
    assert_agrees(model, "reference", f"transformers {name}")


@on_each_backend
@pytest.mark.parametrize("name", cases.PACKS)
def test_an_mlx_pack_agrees_with_mlx_vlm(tmp_path, name, backend):
    model = load_model(write_hybrid_pack(tmp_path, **cases.PACKS[name]))
    assert_agrees(model, backend, f"mlx-vlm {name}")


def test_a_model_does_without_half_a_vision_tower_and_half_a_draft_head(tmp_path):
    lines = []
    model = load_model(write_hybrid_folder(tmp_path / "whole", multimodal=True), notify=lines.append)
    assert_agrees(model, "reference", "transformers multimodal")
    assert "Not using the draft head" in lines[0] and "only text" in lines[1]


def test_the_end_token_of_the_text_model_stops_generation(tmp_path):
    assert (
        7
        in load_model(write_hybrid_folder(tmp_path, multimodal=True, config={"eos_token_id": 7})).stop_tokens
    )


@pytest.mark.parametrize(("tied", "golden"), [(False, "rotated"), (True, "rotated tied")])
def test_a_head_is_used_if_it_is_there_when_the_flags_disagree(tmp_path, tied, golden):
    config = {"tie_word_embeddings": not tied}
    model = load_model(write_hybrid_pack(tmp_path, config=config, **cases.MODELS[golden]))
    assert_agrees(model, "reference", f"transformers {golden}")


@pytest.mark.parametrize("write", [write_tiny_hybrid, write_hybrid_pack])
def test_matrices_of_one_width_share_their_rotation(path, write):
    tensors = load_model(write(path)).checkpoint.tensors.values()
    assert sorted(len(each.signs) for each in {t.weight.rotation for t in tensors} if each) == [128, 256]


def test_quantizing_at_load_keeps_the_rotation_and_leaves_the_convolution_and_gates(path):
    model = load_model(write_tiny_hybrid(path), quantize="q8_0")
    kept = {
        name.split(".")[2]
        for name, t in model.checkpoint.tensors.items()
        if t.format == "F32" and t.shape[1:]
    }
    assert kept == {"ssm_conv1d", "ssm_alpha", "ssm_beta"}
    assert_agrees(model, "reference", "transformers rotated")


def test_a_damaged_trit_scale_is_found(path):
    def spoil(tensors):
        (rows,) = tensors[0].pieces()
        rows.view(FORMATS["PTQ1_0"].record)["d"][5] = np.inf
        return [replace(tensors[0], pieces=lambda: [rows]), *tensors[1:]]

    assert find_damage(load_model(write_tiny_hybrid(path, format="PTQ1_0")).tensors) == []
    (line,) = find_damage(load_model(write_tiny_hybrid(path, format="PTQ1_0", edit=spoil)).tensors)
    assert "'token_embd.weight' (PTQ1_0)" in line and "row 5" in line


def convert(source, output, quant):
    convert_model(source, output, quant, notify=lambda line: None)
    return output


@pytest.mark.parametrize(
    ("write", "name", "quant"),
    [
        (write_hybrid_folder, "irregular", "F32"),
        (write_hybrid_folder, "binary tied", "Q1_0"),
        (write_hybrid_pack, "binary tied", "Q1_0"),
        (write_hybrid_pack, "rotated tied", "F32"),
        (write_tiny_hybrid, "rotated", "F32"),
        (write_tiny_hybrid, "rotated tiled", "F32"),
    ],
)
def test_a_conversion_gives_the_file_that_llama_cpp_ran(tmp_path, path, write, name, quant):
    ours = convert(write(tmp_path / "in.gguf", **cases.MODELS[name]), tmp_path / "out.gguf", quant)
    write_tiny_hybrid(path, format=quant, **cases.MODELS[name])
    actual, expected = ({t.name: t for t in gguf.GGUFReader(file).tensors} for file in (ours, path))
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        np.testing.assert_allclose(actual[key].data, tensor.data, rtol=1e-6, strict=True, err_msg=key)
    keys = read_metadata(ours)
    for key, value in read_metadata(path).items():
        if key.startswith(("qwen35.", "prism.")) and not key.endswith("sign_mode"):  # ours is always explicit
            assert sorted(np.ravel(keys[key])) == sorted(np.ravel(value)), key
    assert_agrees(load_model(ours), "reference", f"transformers {name}")


@pytest.mark.parametrize(("quant", "name"), [("ptq1_0", "PTQ1_0"), ("pq2_0", "Q2_0_G128"), ("q2_0", "Q2_0")])
@pytest.mark.parametrize("case", ["rotated", "ternary"])
def test_a_ternary_pack_converts_without_loss(tmp_path, path, case, quant, name):
    model = load_model(convert(write_hybrid_pack(tmp_path / "in", **cases.MODELS[case]), path, quant))
    assert model.describe()["formats"].keys() == {name, "F32"}
    assert model.checkpoint.is_rotated == (case == "rotated")
    assert_agrees(model, "reference", f"transformers {case}")


def test_a_rotation_that_gguf_cannot_describe_is_not_converted(tmp_path, path):
    signs = "language_model.lm_head.signs"
    pack = write_hybrid_pack(tmp_path / "in", edit=lambda tensors: tensors | {signs: -tensors[signs]})
    with pytest.raises(ModelError, match="GGUF cannot describe its rotation"):
        convert(pack, path, "q2_0")


def rotation(**keys):
    return {"metadata": {f"prism.hadamard.{key}": value for key, value in keys.items()}}


def hyper(key, value, **options):
    return {"metadata": {f"qwen35.{key}": value}, **options}


def ones(count):
    return np.ones(count, np.int32)


def assert_refused(source, cause):
    with pytest.raises(ModelError, match=cause) as caught:
        load_model(source, notify=lambda line: None)
    assert source.name in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (rotation(version=3, axis=None), "prism.hadamard.version 3 is not supported"),
        (rotation(version=None), "missing required field `prism.hadamard.version`"),
        (rotation(version=2), "version is 2 and tied_output is false, but the head is not a rotated"),
        (rotation(version=1, tied_output=None) | {"tied": True}, "but the head is a rotated embedding"),
        (rotation(transform="dct"), "'dct'.*transform"),
        (rotation(axis="output"), "'output'.*axis"),
        (rotation(sign_mode="seeded"), "'seeded'.*sign_mode"),
        (rotation(block_size=256), "256, does not divide the width 128"),
        (rotation(block_size=48), "48, is not a power of two"),
        (rotation(block_size=2**30), "not a power of two up to"),
        (rotation(block_size=0), "block_size"),
        (rotation(sign_values=ones(383)), "383 signs where its widths need 384"),
        (rotation(sign_values=ones(385)), "385 signs where its widths need 384"),
        (rotation(sign_values=None), "0 signs"),
        (rotation(sign_values=ones(384) * 2), "neither 1 nor -1"),
        (rotation(sign_widths=np.int32([192, 192])), "a width twice"),
        (rotation(sign_widths=np.int32([128, 64, 192])), "no sign vector for the width 256"),
        (rotation(sign_widths=np.int32([2**31 - 1] * 2)), "need 4,294,967,294"),
        (rotation(sign_widths=ones(100_000)), "sign_widths"),
        (rotation(weight_names=[]), "must name some matrices"),
        (rotation(weight_names=["token_embd.weight"]), "not the embedding"),
        (rotation(weight_names=["blk.9.ffn_up.weight"]), "'blk.9.ffn_up.weight', which is no matrix"),
        (rotation(weight_names=["blk.0.ssm_conv1d.weight"]), "which is no matrix"),
        (rotation(inverse_weight_names=["output.weight"]), "inverse_weight_names"),
        (rotation(gdn_v_grouped="no"), "gdn_v_grouped"),
        (hyper("ssm.inner_size", 512), "ssm.inner_size is 512, but .* give 8 heads of 32"),
        (hyper("ssm.time_step_rank", 2**31 - 1), "ssm.inner_size is 256"),
        (hyper("ssm.state_size", None), "ssm.state_size"),
        (hyper("ssm.group_count", 3), "8 value heads cannot share 3 key heads"),
        (hyper("ssm.group_count", 0), "ssm.group_count"),
        (hyper("ssm.group_count", 4), r"attn_qkv.weight' has shape \(384, 128\) where the model needs \(512"),
        (hyper("ssm.group_count", 4, block=0, edit=cases.merged), "attn_qkv_gate.weight' has shape"),
        (hyper("ssm.conv_kernel", 3), "ssm_conv1d.weight' has shape"),
        (hyper("full_attention_interval", 4), "'blk.1.attn_qkv.weight' is missing"),
        (hyper("full_attention_interval", 1), "needs both"),
        (hyper("full_attention_interval", 0), "full_attention_interval"),
        (hyper("attention.recurrent_layers", np.array([True, False])), "kinds of 2 layers, but has 4"),
        (hyper("block_count", 2**31 - 1), "claims 2,147,483,647 layers"),
        (hyper("nextn_predict_layers", 4), "leaves none"),
        (hyper("rope.dimension_count", 128), "cannot turn 128 of a head's 64"),
        (hyper("rope.dimension_count", 15), "cannot turn 15"),
    ],
)
def test_a_bad_gguf_gets_one_line_with_the_cause(path, options, cause):
    assert_refused(write_tiny_hybrid(path, **options), cause)


def changing(ending, change):
    def edit(tensors):
        changed = {name: change(each) if name.endswith(ending) else each for name, each in tensors.items()}
        return {name: each for name, each in changed.items() if each is not None}

    return {"edit": edit}


def listing(*modules):
    return {"config": {"modules": [{"path": path, "block": block} for path, block in modules]}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"config": {"schema_version": 3}}, "schema_version 3 .* is not supported"),
        ({"config": {"gdn_activation_layout": "tiled"}}, "gdn_activation_layout"),
        ({"config": {"model_type": "qwen3_5"}}, "signs' has no place"),
        ({"config": {"text_config": []}}, "Expected `object`"),
        (listing(), "modules"),
        (listing(("lm_head", 64)), "signs' has no place"),
        (listing(("lm_head", 64), ("lm_head", 64)), "lm_head.signs' is missing"),
        (listing(("lm_head", 256)), "256, does not divide the width 128"),
        (listing(("model.norm", 64)), "'model.norm' is no matrix"),
        (changing("lm_head.signs", lambda signs: signs[1:]), r"lm_head.signs' has shape \(127,\)"),
        (changing("lm_head.signs", lambda signs: None), "lm_head.signs' is missing"),
        (changing("lm_head.signs", np.zeros_like), "neither 1 nor -1"),
        (changing("A_log", lambda values: values + 1000), "not finite"),
        (
            changing("0.linear_attn.conv1d.weight", lambda taps: taps.swapaxes(1, 2)),
            "conv1d.weight' has shape",
        ),
    ],
)
def test_a_bad_pack_gets_one_line_with_the_cause(tmp_path, options, cause):
    assert_refused(write_hybrid_pack(tmp_path, **options), cause)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"layer_types": ["mamba"] * 4}, "'mamba'"),
        ({"layer_types": ["linear_attention"] * 4}, "needs both"),
        ({"num_hidden_layers": 2**31 - 1}, "claims"),
        ({"linear_num_value_heads": 2**30}, "has shape"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim"),
        ({"rope_parameters": {"partial_rotary_factor": 2}}, "partial_rotary_factor"),
    ],
)
def test_a_bad_folder_gets_one_line_with_the_cause(tmp_path, config, cause):
    assert_refused(write_hybrid_folder(tmp_path, config=config, block=0), cause)
