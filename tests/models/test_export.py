"""Converting models to GGUF."""

import json
import os

import gguf
import ml_dtypes
import numpy as np
import pytest

from shohin.errors import ModelError, SettingsError
from shohin.models import load_model
from shohin.models.export import convert_model
from shohin.models.gguf.reader import read_metadata
from shohin.models.gguf.splitters import SPLITTERS
from shohin.models.gguf.vocabulary import gguf_vocabulary
from tests.support import model_cases as cases
from tests.support.model_files import END_OF_TEXT, IM_END, TinyModel, write_tiny_folder, write_tiny_model

LOGITS = dict(np.load(cases.GOLDEN / "model_logits.npz"))
TOKENS = json.loads((cases.GOLDEN / "model_tokens.json").read_text(encoding="utf-8"))
WIDE = {"hidden": 256, "heads": 8, "layers": 1}  # every matrix divides into blocks of 256


@pytest.fixture
def notices():
    return []


@pytest.fixture
def convert(tmp_path, notices):
    def run(source, quant, output=tmp_path / "out.gguf", **options):
        convert_model(source, output, quant, overwrite=True, notify=notices.append, **options)
        return load_model(output)

    return run


def low_bit(levels, group, keep=()):
    """An edit that gives the matrices these levels, with a bfloat16 scale for each group."""

    def edit(tensors):
        random = np.random.default_rng(0)
        for name, values in tensors.items():
            if values.ndim == 2 and name not in keep:
                scales = random.uniform(0.01, 0.1, (values.size // group, 1))
                rounded = random.choice(levels, (len(scales), group)) * scales
                tensors[name] = rounded.reshape(values.shape).astype(ml_dtypes.bfloat16)
        return tensors

    return edit


def assert_same_weights(first, second):
    for name, tensor in first.checkpoint.tensors.items():
        np.testing.assert_array_equal(
            tensor.weight.to_floats(), second.checkpoint.tensors[name].weight.to_floats()
        )


def replace_tokenizer(folder, **parts):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | parts))
    return folder


@pytest.mark.parametrize("case", cases.FOLDERS)
def test_a_converted_folder_agrees_with_transformers(tmp_path, convert, case):
    model = convert(write_tiny_folder(tmp_path / "in", **cases.FOLDERS[case]), "f32")
    assert cases.relative_error(cases.logits_of(model), LOGITS[f"transformers {case}"]) < 2e-3


def test_a_converted_gguf_keeps_its_bytes_and_its_metadata(tmp_path, convert):
    metadata = {"general.license": "mit", "general.sampling.top_k": np.int32(-1), "general.file_type": 1}
    source = write_tiny_model(tmp_path / "in.gguf", metadata=metadata, **cases.GGUFS["llama"])
    converted = convert(source, "F32").path
    before, after = (
        {t.name: t.data.tobytes() for t in gguf.GGUFReader(p).tensors} for p in (source, converted)
    )
    assert after == before
    assert [read_metadata(converted)[key] for key in metadata] == ["mit", -1, 0]


@pytest.mark.parametrize("quant", ["F16", "BF16", "Q8_0", "Q4_0", "TQ1_0", "TQ2_0"])
def test_bytes_agree_with_the_gguf_package(tmp_path, convert, quant):
    path = convert(write_tiny_folder(tmp_path / "in", **WIDE), quant, force=True).path
    weights = TinyModel(**WIDE).weights()
    for tensor in gguf.GGUFReader(path).tensors:
        kind = gguf.GGMLQuantizationType[quant if len(tensor.shape) == 2 else "F32"]
        assert tensor.tensor_type == kind
        assert tensor.data.tobytes() == gguf.quantize(weights[tensor.name], kind).tobytes()


@pytest.mark.parametrize(("quant", "error"), [("f8_e4m3", 0.03), ("f8_e5m2", 0.06)])
def test_fp8_stays_within_its_precision(tmp_path, convert, quant, error):
    head = convert(write_tiny_folder(tmp_path / "in"), quant).checkpoint.tensors["output.weight"]
    assert head.format == quant.upper()
    assert cases.relative_error(head.weight.to_floats(), TinyModel().weights()["output.weight"]) < error


@pytest.mark.parametrize(
    ("levels", "group", "quant", "name"),
    [
        ([-1, 1], 128, "q1_0", "Q1_0"),
        ([-1, 1], 128, "q2_0", "Q2_0"),
        ([-1, 0, 1], 128, "q2_0", "Q2_0"),
        ([-1, 0, 1], 128, "pq2_0", "Q2_0_G128"),
        ([-1, 0, 1], 128, "tq2_0_g128", "TQ2_0_G128"),
        ([-1, 0, 1], 256, "tq1_0", "TQ1_0"),
        ([-1, 0, 1], 256, "tq2_0", "TQ2_0"),
    ],
)
def test_low_bit_models_convert_without_loss(tmp_path, convert, levels, group, quant, name):
    source = write_tiny_folder(tmp_path / "in", architecture="llama", edit=low_bit(levels, group), **WIDE)
    model = convert(source, quant)
    assert model.describe()["formats"].keys() == {name, "F32"}
    assert_same_weights(model, load_model(source))


def test_an_mlx_pack_converts(tmp_path, convert):
    factors = np.random.default_rng(0).standard_normal((2, 273, 2)).astype(np.float16)
    words = np.random.default_rng(1).integers(2**32, size=(273, 16), dtype=np.uint32)
    pack = {"lm_head.weight": words, "lm_head.scales": factors[0], "lm_head.biases": factors[1]}
    config = {"quantization": {"group_size": 64, "bits": 4}}
    source = write_tiny_folder(tmp_path / "in", config=config, edit=lambda tensors: tensors | pack)
    assert_same_weights(convert(source, "f32"), load_model(source))


def with_last_row(name, value):
    def edit(tensors):
        tensors = low_bit([-1, 1], 128)(tensors)
        tensors[name][-1, 0] = value
        return tensors

    return edit


@pytest.mark.parametrize(
    ("edit", "quant", "cause"),
    [
        (None, "q1_0", r"would change tensor '.*q_proj.weight' by \d\d%.*not trained for that.*--force"),
        (low_bit([-1, 0, 1], 128), "q1_0", "two values.*q2_0 would lose nothing"),
        (low_bit([-1, 0, 1], 128), "tq2_0", "for each 256 weights.*q2_0 would lose nothing"),
        (with_last_row("lm_head.weight", 5), "q1_0", "would change tensor 'lm_head.weight'"),
        (
            with_last_row("lm_head.weight", np.nan),
            "q8_0",
            "'lm_head.weight' holds a value that is not finite",
        ),
        (with_last_row("lm_head.weight", 1e5), "f16", "too large for F16"),
        (with_last_row("lm_head.weight", 1e9), "q8_0", "too large for Q8_0"),
    ],
)
def test_a_ruinous_conversion_is_refused_and_leaves_the_old_file(tmp_path, convert, edit, quant, cause):
    (tmp_path / "out.gguf").write_bytes(b"old")
    with pytest.raises(ModelError, match=cause):
        convert(write_tiny_folder(tmp_path / "in", edit=edit, **WIDE), quant)
    assert {each.name for each in tmp_path.iterdir()} == {"in", "out.gguf"}
    assert (tmp_path / "out.gguf").read_bytes() == b"old"


def test_what_does_not_fit_is_written_at_q8_0(tmp_path, convert, notices):
    edit = low_bit([-1, 0, 1], 256, keep=["model.embed_tokens.weight"])
    source = write_tiny_folder(tmp_path / "in", edit=edit, inner=128, **WIDE)
    formats = {name: tensor.format for name, tensor in convert(source, "tq2_0").checkpoint.tensors.items()}
    assert [name for name in formats if formats[name] == "Q8_0"] == [
        "token_embd.weight",
        "blk.0.ffn_down.weight",
    ]
    assert "'token_embd.weight' and 1 more as Q8_0" in notices[0]
    with pytest.raises(ModelError, match="do not divide into TQ2_0's blocks"):
        convert(write_tiny_folder(tmp_path / "narrow", inner=128), "tq2_0", force=True)


@pytest.mark.filterwarnings("error")
def test_vanishing_weights_become_zeros(tmp_path, convert):
    head = np.full((273, 128), 1e-38, np.float32)
    source = write_tiny_folder(tmp_path / "in", edit=lambda tensors: tensors | {"lm_head.weight": head})
    assert not convert(source, "q8_0").network.head.weights[0].to_floats().any()


def test_an_input_is_never_overwritten(tmp_path, convert):
    source, other = (write_tiny_model(tmp_path / name) for name in ("in.gguf", "tokenizer.gguf"))
    folder, original = write_tiny_folder(tmp_path / "in"), source.read_bytes()
    os.link(source, tmp_path / "link.gguf")
    os.link(folder / "model.safetensors", tmp_path / "weights.gguf")
    for given, output in [(source, source), (source, other), (source, "link.gguf"), (folder, "weights.gguf")]:
        with pytest.raises(SettingsError, match="is an input"):
            convert(given, "q8_0", tmp_path / output, tokenizer=other)
    assert source.read_bytes() == other.read_bytes() == original
    for _ in range(2):  # a GGUF file beside safetensors is not one of their files
        assert convert(folder, "q8_0", folder / "out.gguf").name == "out"


@pytest.mark.parametrize(
    ("output", "quant", "cause"),
    [
        ("config.json", "f16", "must end in .gguf"),
        ("a-00001-of-00002.gguf", "f16", "split"),
        ("missing/out.gguf", "f16", "folder that exists"),
        ("out.gguf", "q4_k_m", "choose from f32"),
    ],
)
def test_bad_arguments_are_refused_before_the_source_is_sought(tmp_path, convert, output, quant, cause):
    with pytest.raises(SettingsError, match=cause):
        convert(tmp_path / "absent", quant, tmp_path / output)


def test_the_template_and_special_tokens_come_along(tmp_path, convert):
    config = {"eos_token_id": [IM_END, 7]}
    model = convert(
        write_tiny_folder(tmp_path / "in", template=cases.TEMPLATE, vocab_size=280, config=config), "f16"
    )
    assert model.template.encode(cases.MESSAGES, tools=cases.TOOLS) == TOKENS["chat"]
    assert model.stop_tokens == {END_OF_TEXT, IM_END, 7}
    assert model.tokenizer.token_bytes[279] == b""


@pytest.mark.parametrize("family", ["qwen2", "smollm", "sentencepiece"])
def test_token_ids_survive(tmp_path, convert, family):
    if family == "sentencepiece":
        golden = TOKENS[family]
        keys, ids = (
            {"model": "llama", "scores": golden["scores"], "token_type": golden["types"]},
            golden["ids"],
        )
    else:
        golden = TOKENS["byte_level"]
        keys, ids = {"model": "gpt2", "pre": family, "merges": golden["merges"]}, golden["ids"][family]
    metadata = {
        f"tokenizer.ggml.{key}": value for key, value in (keys | {"tokens": golden["tokens"]}).items()
    }
    parts = json.loads(gguf_vocabulary(metadata, print).pipeline)
    decoder = {"type": "ByteFallback" if family == "sentencepiece" else "ByteLevel"}
    folder = replace_tokenizer(write_tiny_folder(tmp_path / "in", vocab_size=520), **parts, decoder=decoder)
    model = convert(folder, "f16")
    assert [model.tokenizer.encode(text) for text in cases.TEXTS] == ids
    assert read_metadata(model.path)["tokenizer.ggml.pre"] == (family if family in SPLITTERS else "default")


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"pre_tokenizer": {"type": "Whitespace"}}, "no GGUF name"),
        ({"normalizer": {"type": "Lowercase"}}, "other tokens"),
    ],
)
def test_a_tokenizer_that_gguf_cannot_describe_is_refused(tmp_path, convert, parts, cause):
    with pytest.raises(ModelError, match=cause):
        convert(replace_tokenizer(write_tiny_folder(tmp_path / "in"), **parts), "f16")


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_white_space_beside_control_tokens_survives(tmp_path, convert, scheme):
    golden = TOKENS["sentencepiece"]
    keys = {
        "model": "llama",
        "scores": golden["scores"],
        "token_type": golden["types"],
        "tokens": golden["tokens"],
    }
    pipeline = gguf_vocabulary(
        {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, print
    ).pipeline
    folder = replace_tokenizer(
        write_tiny_folder(tmp_path / "in", vocab_size=520, layers=1),
        model=json.loads(pipeline)["model"],
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False},
        decoder={"type": "ByteFallback"},
        added_tokens=[
            {"id": 1, "content": "<s>", "special": True},
            {"id": 2, "content": "</s>", "special": True, "rstrip": True},
        ],
    )
    text = " Hello<s>world<s> pay</s>\n return"
    expected = load_model(folder).tokenizer.encode(text, parse_control=True)
    assert convert(folder, "f16").tokenizer.encode(text, parse_control=True) == expected


def test_every_end_token_survives(tmp_path, convert):
    folder = write_tiny_folder(tmp_path / "in", layers=1)
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 2, 3, 4]}')
    assert convert(folder, "f16").stop_tokens == load_model(folder).stop_tokens > {1, 2, 3, 4}


def test_an_unusual_yarn_magnitude_is_written_for_llama_cpp_too(tmp_path, convert):
    config = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "attention_factor": 2.0}}
    model = convert(write_tiny_folder(tmp_path / "in", layers=1, config=config), "f16")
    assert model.checkpoint.config.rope.attention_factor == 2
    assert read_metadata(model.path)["qwen3.rope.scaling.attn_factor"] == pytest.approx(2 / 1.138629)
