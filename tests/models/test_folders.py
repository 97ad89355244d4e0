import json
import os

import ml_dtypes
import numpy as np
import pytest

from shohin.errors import ModelError
from shohin.models import load_model
from shohin.models.export import convert_model
from shohin.models.huggingface.checkpoint import read_config
from tests.support import model_cases as cases
from tests.support.model_files import IM_END, write_tiny_folder

EMBEDDING = "model.embed_tokens"
SHAPE = (273, 128)
TRANSFORMERS = json.loads((cases.GOLDEN / "folder_facts.json").read_text())


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(("levels", "bits"), [([-1, 1], 1), ([-1, 0, 1], 2), ([-1, 0.5, 1], None)])
def test_unpacked_weights_are_repacked_only_without_loss(tmp_path, dtype, levels, bits):
    random = np.random.default_rng(0)
    codes = random.choice(levels, SHAPE)
    codes[:-1] = random.choice([-1, 1], (SHAPE[0] - 1, SHAPE[1]))  # only the last row gives the kind away
    values = (codes * random.uniform(0.01, 1, (SHAPE[0], 1))).astype(dtype)
    folder = write_tiny_folder(tmp_path, edit=lambda tensors: tensors | {f"{EMBEDDING}.weight": values})
    embedding = load_model(folder).network.embedding
    assert embedding.layout.bits == (bits or 8 * values.itemsize)
    np.testing.assert_array_equal(embedding.to_floats(), values.astype(np.float32))


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_an_mlx_pack_with_its_own_setting(tmp_path, bits):
    random = np.random.default_rng(0)
    codes = random.integers(2**bits, size=SHAPE, dtype=np.uint32)
    scales, biases = random.standard_normal((2, SHAPE[0], 2)).astype(np.float16)
    shifts = np.arange(0, 32, bits, dtype=np.uint32)
    words = (codes.reshape(SHAPE[0], -1, len(shifts)) << shifts).sum(axis=-1, dtype=np.uint32)
    pack = {f"{EMBEDDING}.weight": words, f"{EMBEDDING}.scales": scales, f"{EMBEDDING}.biases": biases}
    config = {"quantization": {"group_size": 32, "bits": 4, EMBEDDING: {"group_size": 64, "bits": bits}}}
    model = load_model(write_tiny_folder(tmp_path, config=config, edit=lambda tensors: tensors | pack))
    expected = codes.astype(np.float32) * scales.repeat(64, axis=1) + biases.repeat(64, axis=1)
    np.testing.assert_array_equal(model.network.embedding.to_floats(), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"config": {"model_type": "qwen3_5_moe"}}, "'qwen3_5_moe' is not supported"),
        ({"config": {"hidden_act": "gelu"}}, "hidden_act"),
        ({"config": {"hidden_size": 256}}, "has shape"),
        ({"config": {"rope_scaling": {"type": "longrope", "factor": 2}}}, "longrope"),
        ({"config": {"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 1e-320}}}, "beta_fast"),
        ({"config": {"rope_scaling": {"type": "yarn", "factor": 2, "mscale": "inf"}}}, "mscale"),
        ({"config": {"rope_scaling": {"type": "yarn", "factor": 1e29}}}, "factor"),
        ({"config": {"quantization_config": {"quant_method": "awq"}}}, "awq"),
        ({"tied": True, "config": {"tie_word_embeddings": False}}, "lm_head.weight"),
        ({"edit": lambda tensors: tensors | {"odd": np.ones(4, np.int8)}}, "'odd' has type 'I8'"),
        ({"vocab_size": 200}, "273 tokens but the model only 200"),
    ],
)
def test_a_bad_folder_names_the_cause(tmp_path, options, cause):
    with pytest.raises(ModelError, match=cause):
        load_model(write_tiny_folder(tmp_path, **options))


def test_a_short_or_missing_shard_is_named(tmp_path):
    shard = write_tiny_folder(tmp_path, shards=2) / "model-00002-of-00002.safetensors"
    os.truncate(shard, shard.stat().st_size - 7)
    with pytest.raises(ModelError, match=f"{shard.name}: truncated: 7 of"):
        load_model(tmp_path)
    shard.unlink()
    with pytest.raises(ModelError, match=shard.name):
        load_model(tmp_path)


def test_files_saved_on_windows(tmp_path):
    write_tiny_folder(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}\n<|im_end|>\n")
    for path in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_model(tmp_path).template.encode([{"role": "user", "content": "a"}]) == [97, 10, IM_END]


def test_a_sliding_window_bounds_the_context(tmp_path):
    lines = []
    write_tiny_folder(tmp_path, architecture="llama", config={"model_type": "mistral", "sliding_window": 100})
    assert load_model(tmp_path, notify=lines.append).context_length == 100
    assert "sliding" in lines[0]


@pytest.mark.parametrize("case", cases.CONFIGS)
def test_absent_keys_and_windows_mean_what_they_do_to_transformers(tmp_path, case):
    config, expected = read_config(cases.write_config(tmp_path, case)), TRANSFORMERS["configs"][case]
    assert {name: getattr(config, name) for name in expected} == expected


def test_scaling_that_is_added_to_a_newer_config_counts(tmp_path):
    parameters = {"rope_type": "default", "rope_theta": 5e5}
    config = {"rope_parameters": parameters, "rope_scaling": {"type": "yarn", "factor": 2}}
    facts = load_model(write_tiny_folder(tmp_path, config=config)).describe()
    assert (facts["rope_scaling"], facts["rope_theta"]) == ("yarn x2", 5e5)


@pytest.mark.parametrize("case", cases.BOS_CASES)
def test_a_bos_is_added_where_transformers_adds_one(tmp_path, case):
    tokenizer = load_model(cases.write_bos_folder(tmp_path, case)).tokenizer
    assert tokenizer.encode("a", add_bos=True) == TRANSFORMERS["bos"][case]


def test_a_request_with_tools_takes_the_template_for_them(tmp_path):
    folder = write_tiny_folder(tmp_path / "in", layers=1)
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0].function.name }}")
    convert_model(folder, tmp_path / "out.gguf", "f16", notify=pytest.fail)
    for source in (folder, tmp_path / "out.gguf"):
        template, messages = load_model(source).template, [{"role": "user", "content": "a"}]
        assert [template.render(messages, tools, None) for tools in (None, cases.TOOLS)] == [
            "plain",
            "weather",
        ]
