"""Record llama.cpp's token ids under each pre-tokenizer. Needs tokenizers 0.x and a C++ compiler:

python -m tests.golden.make_splitter_goldens LLAMA_CPP_CHECKOUT LLAMA_CPP_LIBRARY_FOLDER
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers

from shohin.models.gguf.splitters import SPLITTERS
from shohin.models.gguf.writer import write_gguf
from tests.support import model_cases as cases

TEXTS = [
    *cases.TEXTS,
    "parseHTTPResponse, iPhone's XMLHttp éA éAb приветМир ǅungla; a/b//\n/c 1234567 ١٢٣٤",
    "“松”，\u3000 盆栽！ 2〇 ქართული աբ 𐐀𐐨 x\u2003\u2003ก  \t\n .net @me #1 `a|b` ~^ €5  ",
]


def vocabulary():
    """The merges are learnt across word boundaries, so that a wrong split shows in the ids."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    engine = tokenizers.Tokenizer(tokenizers.models.BPE())
    engine.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=640, initial_alphabet=byte_level.alphabet())
    engine.train_from_iterator(TEXTS, trainer)
    model = json.loads(engine.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "Ġtrailing"]  # a word that no merge makes
    merges = [" ".join(merge) for merge in model["merges"]]
    return {"model": "gpt2", "tokens": tokens, "merges": merges, "bos_token_id": 0, "eos_token_id": 0}


def main(scratch, checkout, libraries):
    program, path = scratch / "llama_tokens", scratch / "vocabulary.gguf"
    includes = [f"-I{checkout}/include", f"-I{checkout}/ggml/include"]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"]
    subprocess.run(["c++", cases.GOLDEN / "llama_tokens.cpp", "-o", program, *includes, *linking], check=True)
    keys, ids = vocabulary(), {}
    kinds = np.ones(len(keys["tokens"]), np.int32)
    for name in (name for name, splitter in SPLITTERS.items() if not splitter.composes):
        values = {f"tokenizer.ggml.{k}": v for k, v in (keys | {"pre": name, "token_type": kinds}).items()}
        write_gguf(path, {"general.architecture": "llama", **values}, [])
        output = subprocess.check_output([program, path], input="\0".join(TEXTS).encode())
        ids[name] = [list(map(int, line.split())) for line in output.splitlines()]
    golden = json.dumps({"texts": TEXTS, "keys": keys, "ids": ids}, ensure_ascii=False, separators=(",", ":"))
    (cases.GOLDEN / "splitter_tokens.json").write_text(golden, encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), *sys.argv[1:])
