"""Record what transformers, SentencePiece and llama.cpp make of the cases in tests/support/model_cases.py.

Needs torch, transformers, sentencepiece, a C++ compiler and a llama.cpp built with shared libraries:

    python -m tests.golden.make_model_goldens LLAMA_CPP_CHECKOUT LLAMA_CPP_LIBRARY_FOLDER
"""

import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers

from tests.support import model_cases as cases
from tests.support.model_files import write_tiny_folder, write_tiny_model


def transformers_logits(source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([cases.PROMPT])).logits[0, -cases.DRAWS :].numpy()


def llama_cpp_runner(scratch, checkout, libraries):
    program = scratch / "llama_logits"
    includes = [f"-I{checkout}/include", f"-I{checkout}/ggml/include"]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"]
    subprocess.run(["c++", cases.GOLDEN / "llama_logits.cpp", "-o", program, *includes, *linking], check=True)

    def logits(path):
        output = subprocess.check_output([program, path, *map(str, cases.PROMPT)])
        return np.frombuffer(output, np.float32).reshape(len(cases.PROMPT), -1)[-cases.DRAWS :]

    return logits


def byte_level_ids(smollm2):
    """The merges are learnt across word boundaries, so that a wrong split shows in the ids."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    engine = tokenizers.Tokenizer(tokenizers.models.BPE())
    engine.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=520, initial_alphabet=byte_level.alphabet())
    engine.train_from_iterator(cases.TEXTS, trainer)
    model, ids = json.loads(engine.to_str())["model"], {}
    qwens = {"qwen2": transformers.Qwen2Tokenizer(), "qwen35": transformers.Qwen3_5Tokenizer()}
    for name, family in ({k: v.backend_tokenizer for k, v in qwens.items()} | {"smollm": smollm2}).items():
        engine.pre_tokenizer = family.pre_tokenizer
        engine.normalizer = family.normalizer
        ids[name] = [engine.encode(text).ids for text in cases.TEXTS]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {"tokens": tokens, "merges": [" ".join(pair) for pair in model["merges"]], "ids": ids}


def sentencepiece_ids():
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(cases.TEXTS[:3]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=460,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    tokens = range(len(model))
    kinds = {2: model.is_unknown, 3: model.is_control, 6: model.is_byte}
    return {
        "tokens": [model.id_to_piece(token) for token in tokens],
        "scores": [model.get_score(token) for token in tokens],
        "types": [next((kind for kind, test in kinds.items() if test(token)), 1) for token in tokens],
        "ids": model.encode(cases.TEXTS),
    }


def chat_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


def config_facts(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    kinds = getattr(config, "layer_types", None)
    slides = "sliding_attention" in kinds if kinds else config.model_type == "mistral"
    return {
        "kv_heads": config.num_key_value_heads,
        "head_size": getattr(config, "head_dim", config.hidden_size // config.num_attention_heads),
        "context_length": config.max_position_embeddings,
        "sliding_window": config.sliding_window if slides else None,
    }


def folder_facts(scratch):
    tokenizer_of = transformers.AutoTokenizer.from_pretrained
    return {
        "configs": {case: config_facts(cases.write_config(scratch / case, case)) for case in cases.CONFIGS},
        "bos": {c: tokenizer_of(cases.write_bos_folder(scratch / c, c)).encode("a") for c in cases.BOS_CASES},
    }


def main(scratch, checkout, libraries):
    logits, llama_cpp_logits = {}, llama_cpp_runner(scratch, checkout, libraries)
    for case, options in cases.GGUFS.items():
        logits[f"llama.cpp {case}"] = llama_cpp_logits(write_tiny_model(scratch / f"{case}.gguf", **options))
    for case, options in cases.FOLDERS.items():
        logits[f"transformers {case}"] = transformers_logits(write_tiny_folder(scratch / case, **options))
    logits["transformers smollm2"] = transformers_logits(cases.SMOLLM2)[:, :: cases.SMOLLM2_STRIDE]
    np.savez_compressed(cases.GOLDEN / "model_logits.npz", **logits)

    (cases.GOLDEN / "folder_facts.json").write_text(json.dumps(folder_facts(scratch), indent=1))

    folder = write_tiny_folder(scratch / "chat", template=cases.TEMPLATE)
    tiny = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    smollm2 = tokenizers.Tokenizer.from_pretrained(cases.SMOLLM2)
    tokens = {
        "byte_level": byte_level_ids(smollm2),
        "sentencepiece": sentencepiece_ids(),
        "chat": chat_ids(tiny, cases.MESSAGES, tools=cases.TOOLS),
        "smollm2": [smollm2.encode(text).ids for text in cases.TEXTS],
        "smollm2_chat": chat_ids(transformers.AutoTokenizer.from_pretrained(cases.SMOLLM2), cases.MESSAGES),
    }
    (cases.GOLDEN / "model_tokens.json").write_text(json.dumps(tokens, ensure_ascii=False), encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), *sys.argv[1:])
