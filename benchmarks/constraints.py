"""Whether constrained answers are always valid, and what a constraint costs in decoding speed.

    python benchmarks/constraints.py smollm2-135m-q8_0.gguf

Answers are judged by Python's `re` and `ast`, and by `jsonschema`, not by Shohin's own recognizer.
"""

import argparse
import ast
import asyncio
import json
import random
import re
from collections import Counter
from statistics import median

import jsonschema

from shohin import Engine, RequestError
from shohin.grammar import A_N_B_N, ARITHMETIC, JSON

AT_ONCE = 8
BUDGETS = (12, 24, 48, 96)
TEMPERATURES = (0, 0.7, 1, 1.5)
PROMPTS = ("Tell me about a bonsai.", "Reply in JSON: who are you?", "What is 12 * 7?", "Écris un poème. 🌳")

ORDER = {
    "type": "object",
    "properties": {
        "id": {"type": "string", "pattern": "^[A-Z]{2}[0-9]{3}$"},
        "state": {"enum": ["open", "paid", "sent"]},
        "quantity": {"type": "integer", "minimum": 1, "maximum": 250},
        "note": {"type": ["string", "null"], "maxLength": 40},
    },
    "required": ["id", "state", "quantity"],
    "additionalProperties": False,
}
TREE = {
    "type": "object",
    "properties": {"label": {"type": "string"}, "children": {"type": "array", "items": {"$ref": "#"}}},
    "required": ["label", "children"],
    "additionalProperties": False,
}
READINGS = {
    "type": "array",
    "items": {"oneOf": [{"type": "number", "minimum": -40, "exclusiveMaximum": 55.5}, {"type": "boolean"}]},
    "minItems": 2,
    "maxItems": 6,
}
NOTES = {
    "type": "array",
    "items": TREE | {"properties": {"label": {"type": "string"}}, "required": ["label"]},
}
MOODS = ["happy", "sad", "très fâché", "sad but hopeful"]


def regex(pattern):
    return {"regex": pattern}, lambda text: re.fullmatch(pattern, text, re.ASCII)


def schema(document):
    validator = jsonschema.Draft202012Validator(document)
    return {"json_schema": document}, lambda text: validator.is_valid(json.loads(text))


def is_balanced(text):
    return text and text == "a" * (len(text) // 2) + "b" * (len(text) // 2)


CASES = {
    "code": regex("[A-Z]{3}-[0-9]{4}"),
    "email": regex(r"[a-z]+(\.[a-z]+)?@[a-z]+\.(com|org)"),
    "sentences": regex(r"([A-Z][a-z]*( [a-z]+){2,}\. ){2}"),
    "choice": ({"choice": MOODS}, MOODS.__contains__),
    "order": schema(ORDER),
    "tree": schema(TREE),
    "readings": schema(READINGS),
    "object": ({"json_object": True}, lambda text: isinstance(json.loads(text), dict)),
    "json grammar": ({"grammar": JSON}, lambda text: [json.loads(text)]),
    "arithmetic": ({"grammar": ARITHMETIC}, lambda text: ast.parse(text, mode="eval")),
    "a^n b^n": ({"grammar": A_N_B_N}, is_balanced),
}


def ask(engine, prompt, **options):
    return engine.chat([{"role": "user", "content": prompt}], **options)


async def check_validity(engine, count):
    async def work():
        for seed in seeds:
            name, chance = list(CASES)[seed % len(CASES)], random.Random(seed)
            options, is_valid = CASES[name]
            options = {"seed": seed, "temperature": chance.choice(TEMPERATURES), **options}
            prompt = chance.choice(PROMPTS)
            try:
                result = await ask(engine, prompt, max_tokens=chance.choice(BUDGETS), **options)
            except RequestError as refusal:
                if refusal.code != "max_tokens_too_small":
                    raise
                tally["refused as too short, and asked again"] += 1
                result = await ask(engine, prompt, max_tokens=max(BUDGETS), **options)
            tally[f"ended by {result.choices[0].finish_reason}"] += 1
            try:
                valid = is_valid(result.text)
            except (ValueError, SyntaxError):
                valid = False
            if not valid:
                invalid.append(seed)
                print(f"invalid: {name}, seed {seed}: {result.text!r}")

    seeds, tally, invalid = iter(range(count)), Counter(), []
    await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    print(
        f"{count - len(invalid)} of {count} valid; " + "; ".join(f"{n} {what}" for what, n in tally.items())
    )
    return not invalid


async def compare_speeds(engine, rounds, tokens):
    """The budget is ample and each stream is left early, as a tight one would add the work of steering."""

    async def pace(seed, **options):
        messages = [{"role": "user", "content": "List facts about trees, in JSON."}]
        async with engine.stream_chat(messages, seed=seed, presence_penalty=0, **options) as stream:
            while await stream.receive() and stream.usage.completion_tokens < tokens:
                pass
            return stream.metrics.tokens_per_second

    long_answers = {
        "JSON Schema": {"json_schema": NOTES | {"minItems": 40}},
        "regex": {"regex": r"([A-Z][a-z]*( [a-z]+){2,12}\. ){40}"},
    }
    for name, options in long_answers.items():
        pairs = [(await pace(seed, ignore_eos=True), await pace(seed, **options)) for seed in range(rounds)]
        free, bound = map(median, zip(*pairs, strict=True))
        share = median(constrained / unconstrained for unconstrained, constrained in pairs)
        print(f"{name}: {bound:.1f} tokens/s against {free:.1f} unconstrained; median ratio {share:.1%}")


async def main(arguments):
    async with Engine(arguments.model, max_sequences=AT_ONCE) as engine:
        valid = await check_validity(engine, arguments.count)
    if arguments.rounds:
        async with Engine(arguments.model, speculation="off") as engine:  # which would favour the constraint
            await compare_speeds(engine, arguments.rounds, arguments.tokens)
    return valid


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--count", type=int, default=1000, help="generations to check")
    parser.add_argument("--rounds", type=int, default=9, help="pairs of timed answers for each constraint")
    parser.add_argument("--tokens", type=int, default=96, help="in each timed answer")
    raise SystemExit(not asyncio.run(main(parser.parse_args())))
