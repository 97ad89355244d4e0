import contextlib
import os
import random
import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest

from shohin.errors import ModelError
from shohin.kernels.formats import FORMATS
from shohin.kernels.weights import dequantize
from shohin.models import load_model
from shohin.models.gguf.writer import TensorSource, write_gguf
from tests.support.model_files import TinyModel, write_tiny_folder, write_tiny_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def retyped(type_id):
    return lambda tensors: [replace(t, type_id=type_id) if len(t.shape) == 2 else t for t in tensors]


def adding(name):
    return lambda tensors: [*tensors, TensorSource.from_floats(name, np.ones(8, np.float32), FORMATS["F32"])]


def test_the_gguf_package_reads_what_is_written(path):
    tensors = load_model(write_tiny_model(path, format="Q8_0")).checkpoint.tensors
    theirs = gguf.GGUFReader(path).tensors
    assert {tensor.name for tensor in theirs} == set(tensors)
    for tensor in theirs:
        expected = np.atleast_2d(gguf.dequantize(tensor.data, tensor.tensor_type))
        np.testing.assert_array_equal(tensors[tensor.name].weight.to_floats(), expected)


def with_random_codes(name):
    """An edit for the formats that have no encoder: any bytes will do, if the scales are finite."""
    form, chance = FORMATS[name], np.random.default_rng(0)

    def fill(tensor):
        rows = chance.integers(256, size=(tensor.shape[0], form.row_bytes(tensor.shape[1])), dtype=np.uint8)
        for field in sorted({"d", "dmin", "m"} & set(form.record.names)):
            scales = rows.view(form.record)[field]
            scales[:] = chance.uniform(0.001, 0.01, scales.shape)
        return replace(tensor, format=form, pieces=lambda: [rows])

    return lambda tensors: [fill(tensor) if len(tensor.shape) == 2 else tensor for tensor in tensors]


@pytest.mark.parametrize(
    "name",
    ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "IQ2_S", "TQ2_0"],
)
def test_quantized_files_load_as_the_gguf_package_reads_them(path, name):
    write_tiny_model(path, architecture="llama", hidden=256, heads=8, layers=1, edit=with_random_codes(name))
    tensors = load_model(path).checkpoint.tensors
    for tensor in gguf.GGUFReader(path).tensors:
        expected = np.atleast_2d(gguf.dequantize(tensor.data, tensor.tensor_type))
        if tensor.name.endswith(("attn_q.weight", "attn_k.weight")):
            heads = expected.reshape(-1, 32, 256)
            expected = np.hstack([heads[:, 0::2], heads[:, 1::2]]).reshape(expected.shape)
        np.testing.assert_array_equal(tensors[tensor.name].weight.to_floats(), expected)
    assert tensors["output.weight"].format == name


def test_oxibonsais_tq2_0_is_read_in_column_order(path):
    block = np.frombuffer(bytes([0b11_10_01_00]) * 64 + np.float16(0.5).tobytes(), np.uint8)

    def edit(tensors):
        return [*tensors[:-1], replace(tensors[-1], pieces=lambda: [np.tile(block, (273, 1))])]

    def first_row(version):
        metadata = {"general.quantization_version": version}
        write_tiny_model(path, format="TQ2_0", hidden=256, heads=8, layers=1, edit=edit, metadata=metadata)
        return load_model(path).network.head.weights[0].to_floats()[0]

    np.testing.assert_array_equal(first_row("TQ2_0"), np.tile([-0.5, 0, 0.5, 0], 64))
    np.testing.assert_array_equal(first_row(2), np.tile(np.repeat([-0.5, 0, 0.5, 1], 32), 2))


@pytest.mark.parametrize(
    ("name", "type_id"),
    [("Q2_0", 42), ("Q2_0_G128", 42), ("TQ2_0_G128", 42), ("Q2_0_G128", 142), ("F8_E4M3", 43)],
)
def test_contested_type_ids_are_told_apart(path, name, type_id):
    model = load_model(write_tiny_model(path, format=name, edit=retyped(type_id)))
    assert model.describe()["formats"].keys() == {name, "F32"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metadata": {"general.architecture": "qwen35moe"}}, "'qwen35moe' is not supported"),
        ({"edit": retyped(143)}, "type 143, but not the size"),
        ({"edit": retyped(39)}, r"'token_embd.weight' has type 39 \(MXFP4\)"),
        ({"edit": retyped(999)}, "type 999"),
        ({"edit": retyped(43)}, "type 43, but not the size"),
        ({"format": "Q1_0", "metadata": {"general.quantization_version": "Q1_0G128"}}, "OxiBonsai"),
        ({"format": "Q4_0", "metadata": {"general.quantization_version": "Q4_0"}}, "OxiBonsai"),
        ({"edit": adding("rope_factors_long.weight")}, "'rope_factors_long.weight' has no place"),
        ({"edit": adding("output_norm.weight")}, "appears twice"),
        ({"edit": lambda tensors: tensors[1:]}, "'token_embd.weight' is missing"),
        ({"metadata": {"qwen3.attention.head_count": 8}}, "has shape"),
        ({"metadata": {"qwen3.block_count": 1}}, "has no place"),
        ({"metadata": {"qwen3.block_count": "two"}}, "block_count"),
        ({"metadata": {"qwen3.rope.dimension_count": 16}}, "rope over 16"),
        ({"metadata": {"qwen3.rope.scaling.type": "longrope"}}, "longrope"),
        ({"architecture": "llama", "metadata": {"tokenizer.ggml.pre": None}}, "no pre-tokenizer"),
        ({"metadata": {"tokenizer.ggml.tokens": None}}, "--tokenizer"),
    ],
)
def test_a_bad_file_gets_one_line_with_the_cause(path, options, cause):
    with pytest.raises(ModelError, match=cause) as caught:
        load_model(write_tiny_model(path, **options))
    assert path.name in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a GGUF"),
        (b"<!doctype html>", "not a GGUF"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "claims"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**60), "runs past"),
        (b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 8, 2**60), "claims an array"),
    ],
)
def test_foreign_files_and_enormous_counts_are_refused(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        load_model(path)


@pytest.mark.parametrize("name", ["F32", "Q2_0", "TQ2_0_G128"])
def test_truncation_names_the_shortfall(path, name):
    write_tiny_model(path, format=name, tied=True)
    os.truncate(path, path.stat().st_size - 1000)
    with pytest.raises(ModelError, match=r"model\.gguf: truncated: 1,000 of"):
        load_model(path)


def test_truncation_after_loading_is_an_error_too(path):
    model = load_model(write_tiny_model(path))
    os.truncate(path, 10_000)
    with pytest.raises(ModelError, match="truncated"):
        model.network.embedding.to_floats()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_damaged_header_loads_or_is_refused(path):
    original = write_tiny_model(path, format="Q2_0", layers=1, yarn=True).read_bytes()
    header_end, chance, loaded = original.index(b"output.weight", 5000) + 200, random.Random(0), 0
    for _ in range(200):
        damaged = bytearray(original)
        damaged[chance.randrange(header_end)] = chance.choice([0, 1, 9, 42, 127, 255])
        path.write_bytes(damaged)
        with contextlib.suppress(ModelError):
            loaded += bool(load_model(path, notify=lambda line: None))
    assert 0 < loaded < 200


def test_what_is_skipped_or_assumed_is_named(path):
    write_tiny_model(path, edit=adding("v.patch_embd.weight"), metadata={"tokenizer.ggml.pre": None})
    path.write_bytes(path.read_bytes() + bytes(100))
    lines = []
    load_model(path, notify=lines.append)
    assert "v.patch_embd.weight" in lines[0] and "pre-tokenizer" in lines[1]


def test_a_split_model_needs_every_part(tmp_path):
    tiny = TinyModel()
    parts = [tmp_path / f"tiny-{n:05}-of-00003.gguf" for n in (1, 2, 3)]
    for index, tensors in enumerate([[], tiny.tensors()[:9], tiny.tensors()[9:]]):
        split = {"split.no": np.uint16(index), "split.count": np.uint16(3)}
        write_gguf(parts[index], split | ({} if index else tiny.metadata()), tensors)
    for source in (parts[0], parts[2], tmp_path):
        model = load_model(source)
        assert model.name == "tiny"
        np.testing.assert_array_equal(
            model.network.head.weights[0].to_floats(), tiny.weights()["output.weight"]
        )
    del model  # Windows deletes no file that is open
    parts[1].unlink()
    with pytest.raises(ModelError, match="part 2 of this model's 3 is missing"):
        load_model(parts[0])


def test_a_file_from_oxibonsais_converter_takes_the_rest_from_beside_it(tmp_path, path):
    tiny = TinyModel(format="TQ2_0_G128", head_size=64)
    kept = [key for key in tiny.metadata() if key.startswith("qwen3.") and "attention.key" not in key]
    keys = {key.replace("qwen3.", "llm."): tiny.metadata()[key] for key in kept}
    keys |= {"general.architecture": "qwen3", "general.quantization_version": "TQ2_0_G128"}
    write_gguf(path, keys, tiny.tensors())
    with pytest.raises(ModelError, match=r"put the original model's config\.json, tokenizer\.json"):
        load_model(path, tokenizer=write_tiny_folder(tmp_path / "elsewhere"))
    write_tiny_folder(tmp_path, head_size=64, yarn=True, layers=1)
    with pytest.raises(ModelError, match=r"another model's \(layers is 1, not 2\)"):
        load_model(path)
    write_tiny_folder(tmp_path, head_size=64, yarn=True)
    facts = load_model(path).describe()
    assert (facts["head_size"], facts["rope_scaling"], facts["chat_template"]) == (64, "yarn x4", True)


def test_permuted_rows_can_be_read_from_inside_a_head(path):
    query = (
        load_model(write_tiny_model(path, architecture="llama", format="Q8_0"))
        .network.blocks[0]
        .qkv.weights[0]
    )
    np.testing.assert_array_equal(dequantize(query.layout, query.read(5, 71)), query.to_floats()[5:71])


def test_a_failed_write_leaves_the_old_file(tmp_path, path):
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match="gave 0 bytes"):
        write_gguf(path, {}, [TensorSource("short", (4,), FORMATS["F32"], list)])
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
