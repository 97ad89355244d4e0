"""The CPU time of masks, and of compiling tools, with a real model's vocabulary.

python benchmarks/masks.py MODEL
"""

import argparse
import json
import time

import numpy as np

from shohin.chat.tools.formats import HERMES, XML
from shohin.chat.tools.grammar import tool_language
from shohin.chat.tools.toolbox import Toolbox
from shohin.grammar import ARITHMETIC, JSON, Compiler, GrammarVocabulary, Spec
from shohin.models import load_model

ROUNDS = 20


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


TEXT = {"type": "string"}
PERSON = record(
    name=TEXT, age={"type": "integer", "minimum": 0}, city=TEXT, job=TEXT, active={"type": "boolean"}
)
ITEM = record(title={**TEXT, "maxLength": 80}, price={"type": "number"}, state={"enum": ["new", "used"]})
ORDER = record(placed={**TEXT, "format": "date"}, items={"type": "array", "items": ITEM}, note=TEXT)
A_PERSON = {
    "name": "Mirela Okafor",
    "age": 41,
    "city": "Porto Alegre",
    "job": "tunnel engineer",
    "active": True,
}
AN_ORDER = {
    "placed": "2025-03-14",
    "items": [
        {"title": "Copper wire, two millimetres, for training branches", "price": 12.5, "state": "new"},
        {"title": "Unglazed oval pot", "price": 48, "state": "used"},
    ],
    "note": "Leave the parcel with the neighbour at number 12 if nobody answers the door.",
}
CASES = {
    "schema, five fields": (Spec(json_schema=PERSON), json.dumps(A_PERSON)),
    "schema, nested": (Spec(json_schema=ORDER), json.dumps(AN_ORDER, indent=2)),
    "json_object": (Spec(json_object=True), json.dumps(AN_ORDER)),
    "regex": (Spec(regex="[A-Z]{3}-[0-9]{4}"), "QRS-2048"),
    "GBNF, JSON": (Spec(grammar=JSON), json.dumps(AN_ORDER)),
    "GBNF, arithmetic": (Spec(grammar=ARITHMETIC), "(12+7.5)*(3-(40/8))"),
}


def mask_times(compiler, spec, tokens, max_tokens, rounds):
    """Microseconds to get the mask and take the token, at each position of fresh sequences."""
    times = []
    for _ in range(rounds):
        matcher = compiler.matcher(spec, max_tokens=max_tokens)
        for token in tokens:
            start = time.process_time()
            matcher.mask()
            taken = matcher.consume(token)
            times.append(1e6 * (time.process_time() - start))
            assert taken
    return times


def tool(number, version=0):
    """No two are alike, down to their keys and bounds."""
    kinds = [
        TEXT,
        {"type": "integer", "minimum": 0, "maximum": 100 + number + version},
        {"enum": [f"fast{number}", "slow", "exact"]},
        {"type": "array", "items": TEXT},
        {"type": "boolean"},
    ]
    properties = {f"key{number}_{index}": kind for index, kind in enumerate(kinds)}
    parameters = {"type": "object", "properties": properties, "required": [*properties][:2]}
    return {"type": "function", "function": {"name": f"tool_{number}", "parameters": parameters}}


def time_tools(compiler):
    print(f"{'sixty tools, CPU ms':22}{'first':>11}{'one changed':>18}")
    for name, form, first in (("JSON", HERMES, 0), ("XML", XML, 60)):
        tools, times = [tool(first + number) for number in range(60)], []
        for _ in range(2):
            start = time.process_time()
            language = tool_language(Toolbox.parse(tools, "auto"), form)
            compiler.matcher(Spec(constraints=[language]), max_tokens=4096)
            times.append(1e3 * (time.process_time() - start))
            tools[30] = tool(first + 30, version=1000)
        print(f"{name:22}{times[0]:11.0f}{times[1]:18.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="only its tokenizer is used")
    model = load_model(parser.parse_args().model)
    tokenizer = model.tokenizer
    start = time.process_time()
    vocabulary = GrammarVocabulary(
        tokenizer.token_bytes, tokenizer.control_tokens, model.stop_tokens, tokenizer.encode
    )
    compiler = Compiler(vocabulary)
    compiler.matcher(Spec(regex="ab"), max_tokens=2)
    print(f"{vocabulary.size:,} tokens, prepared once in {time.process_time() - start:.2f} s")
    print(f"{'':22}{'compile ms':>11}{'p50 µs':>9}{'p99 µs':>9}{'tight, first use':>18}{'tight, later':>14}")
    for name, (spec, text) in CASES.items():
        tokens = tokenizer.encode(text)
        start = time.process_time()
        compiler.matcher(spec, max_tokens=4096)
        compile_ms = 1e3 * (time.process_time() - start)
        p50, p99 = np.percentile(mask_times(compiler, spec, tokens, 4096, ROUNDS), [50, 99])
        first, later = (np.mean(mask_times(compiler, spec, tokens, len(tokens) + 8, 1)) for _ in range(2))
        print(f"{name:22}{compile_ms:11.1f}{p50:9.0f}{p99:9.0f}{first:18.0f}{later:14.0f}")
    print("Tight: mean µs a token, when max_tokens is only 8 more than the text takes.")
    time_tools(compiler)


if __name__ == "__main__":
    main()
