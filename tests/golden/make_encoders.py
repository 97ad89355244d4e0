"""Write encoders.zip: tiny encoders with random weights, as folders and in GGUF, and their outputs.

Needs torch, sentence-transformers and sentencepiece:

    python -m tests.golden.make_encoders LLAMA_CPP_CHECKOUT
"""

import io
import json
import runpy
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import sentencepiece
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support import encoders as cases

CORPUS = [*(Path(__file__).parents[2] / "LICENSE").read_text().splitlines(), *["yes", "no", "École"] * 50]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
BEFORE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
AFTER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
QWEN_CONTEXT = 400


def word_pieces(**options):
    return transformers.BertTokenizer(**options).train_new_from_iterator(CORPUS, 200)


def unigrams(folder):
    """With a character map of two rules, since SentencePiece's usual one is larger than the model."""
    folder.mkdir()
    (rules := folder / "rules.tsv").write_text("FF46\t66\nFF55 FF4C\t75 6C\n")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=200,
        normalization_rule_tsv=rules,
        minloglevel=2,
    )
    (folder / "sentencepiece.bpe.model").write_bytes(model.getvalue())
    return transformers.XLMRobertaTokenizer.from_pretrained(folder)


def qwen_tokenizer(add_eos_token=False):
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(
        CORPUS, 400, new_special_tokens=["<|im_start|>", "<|im_end|>"]
    )
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_eos_token = add_eos_token
    return tokenizer


def save_model(folder, kind, tokenizer, **fields):
    """Weights of few values are exact in half precision, and compress well."""
    model = kind(
        kind.config_class(**{"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id} | fields)
    )
    for name, weights in model.named_parameters():
        is_gain = "norm" in name.lower() and name.endswith("weight")
        weights.data = torch.randint(-2, 3, weights.shape) / 16 + is_gain
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_embedder(folder, source, *stages, max_seq_length=None, **options):
    first = modules.Transformer(source, max_seq_length=max_seq_length)
    SentenceTransformer(modules=[first, *stages], **options).save(str(folder), create_model_card=False)


def write_folders(root, scratch):
    t, pooling, unit = transformers, lambda mode: modules.Pooling(64, mode), modules.Normalize()
    bert = SIZES | {"max_position_embeddings": 128}
    roberta = SIZES | {"max_position_embeddings": 130, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    qwen = SIZES | {"max_position_embeddings": QWEN_CONTEXT, "num_key_value_heads": 1, "head_dim": 64}
    distilbert = {"dim": 64, "hidden_dim": 96, "n_heads": 2, "n_layers": 2, "max_position_embeddings": 128}
    pieces = unigrams(scratch / "unigrams")
    pairs = t.RobertaTokenizer().train_new_from_iterator(CORPUS, 320)

    source = save_model(scratch / "1", t.BertModel, word_pieces(), **bert)
    save_embedder(root / "bert", source, pooling("mean"), unit, max_seq_length=100)
    source = save_model(scratch / "2", t.BertModel, word_pieces(do_lower_case=False), **bert)
    save_embedder(root / "bert-cased", source, pooling("cls"))
    source = save_model(scratch / "3", t.XLMRobertaModel, pieces, **roberta)
    save_embedder(root / "xlm-roberta", source, pooling("mean"), max_seq_length=128)
    source = save_model(scratch / "4", t.RobertaModel, pairs, **roberta | {"max_position_embeddings": 129})
    save_embedder(root / "roberta", source, pooling("mean"), unit, max_seq_length=128)
    source = save_model(scratch / "5", t.DistilBertModel, word_pieces(), activation="gelu_new", **distilbert)
    prompts = {"prompts": {"any": "any work: "}, "default_prompt_name": "any"}
    save_embedder(root / "distilbert", source, pooling("max"), modules.Dense(64, 24), unit, **prompts)
    source = save_model(scratch / "6", t.Qwen3Model, qwen_tokenizer(add_eos_token=True), **qwen)
    save_embedder(
        root / "qwen3", source, pooling("lasttoken"), unit, prompts={"query": "Instruct: find\nQuery:"}
    )

    source = save_model(scratch / "7", t.BertForSequenceClassification, word_pieces(), num_labels=1, **bert)
    CrossEncoder(source, activation_fn=torch.nn.Identity()).save(
        str(root / "bert-reranker"), create_model_card=False
    )
    pieces.model_max_length = 128
    save_model(
        root / "xlm-roberta-reranker", t.XLMRobertaForSequenceClassification, pieces, num_labels=1, **roberta
    )
    source = save_model(scratch / "8", t.Qwen3ForCausalLM, qwen_tokenizer(), **qwen)
    CrossEncoder(source).save(str(root / "qwen3-reranker"), create_model_card=False)
    save_model(
        root / "qwen3-classifier", t.Qwen3ForSequenceClassification, qwen_tokenizer(), num_labels=1, **qwen
    )


@torch.no_grad()
def qwen_scores(folder):
    """With the prompt and the truncation that Qwen3-Reranker's model card describes."""
    tokenizer, scores = transformers.AutoTokenizer.from_pretrained(folder), []
    model = getattr(
        transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0]
    ).from_pretrained(folder)
    before, after, (yes,), (no,) = map(tokenizer.encode, (BEFORE, AFTER, "yes", "no"))
    for text in cases.TEXTS:
        question = tokenizer.encode(f"<Instruct>: {INSTRUCTION}\n<Query>: {cases.QUERY}\n<Document>: {text}")
        logits = model(
            torch.tensor([before + question[: QWEN_CONTEXT - len(before + after)] + after])
        ).logits[0]
        scores.append(torch.sigmoid(logits[0] if logits.ndim == 1 else logits[-1, yes] - logits[-1, no]))
    return torch.stack(scores).numpy()


def outputs(root):
    found, pairs = {}, [(cases.QUERY, text) for text in cases.TEXTS]
    for name in cases.EMBEDDERS + cases.REAL_EMBEDDERS:
        found[name] = SentenceTransformer(name if "/" in name else str(root / name)).encode(cases.TEXTS)
    found["qwen3 query"] = SentenceTransformer(str(root / "qwen3")).encode_query(cases.TEXTS)
    for name in [*cases.RERANKERS, cases.REAL_RERANKER]:
        source = name if "/" in name else str(root / name)
        found[name] = qwen_scores(source) if "qwen" in name else CrossEncoder(source).predict(pairs)
    found["long query"] = CrossEncoder(str(root / "bert-reranker")).predict(
        [(cases.TEXTS[-1], each) for each in cases.TEXTS]
    )
    return {name: values.astype(float).round(6).tolist() for name, values in found.items()}


def convert(checkout, root, scratch):
    """The converter knows a pre-tokenizer by a hash of the real vocabulary, so here it is told."""
    sys.path[:0] = [str(checkout), str(checkout / "gguf-py")]
    for name in cases.IN_GGUF:
        splitter = {"qwen3": "qwen2", "roberta": "roberta-bpe"}.get(name.split("-")[0], "bert-bge")
        if name.startswith("xlm"):
            (root / name / "sentencepiece.bpe.model").write_bytes(
                (scratch / "unigrams/sentencepiece.bpe.model").read_bytes()
            )
        arguments = ["convert", str(root / name), "--outtype", "f16", "--outfile", str(root / f"{name}.gguf")]
        with (
            mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value=splitter),
            mock.patch("sys.argv", arguments),
        ):
            runpy.run_path(str(checkout / "convert_hf_to_gguf.py"), run_name="__main__")
        (root / name / "sentencepiece.bpe.model").unlink(missing_ok=True)


def main(checkout):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        root, scratch = Path(first), Path(second)
        write_folders(root, scratch)
        (root / "expected.json").write_text(json.dumps(outputs(root)))
        convert(Path(checkout), root, scratch)
        with zipfile.ZipFile(cases.ARCHIVE, "w", zipfile.ZIP_BZIP2) as archive:
            for path in sorted(path for path in root.rglob("*") if path.is_file()):
                archive.write(path, path.relative_to(root))


if __name__ == "__main__":
    main(*sys.argv[1:])
