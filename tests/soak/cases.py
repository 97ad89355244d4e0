"""Random requests, each with a check of its answers that owes nothing to the server's own grammars."""

import json
import re
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jsonschema

from tests.soak.process import CONTEXT
from tests.support.server import CHAT, COMPLETIONS, RESPONSES
from tests.support.tools import FORECAST, WEATHER, closed, tool

_PREAMBLES = [f"Rule {number}: answer in the fewest words. " * 6 for number in range(4)]
_VALUES = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -40, "maximum": 900},
    {"type": "string", "maxLength": 6},
    {"type": "string", "pattern": "^[a-f]{2}-[0-9]$"},
    {"enum": ["red", "grün", 3, None]},
    {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 3},
]


@dataclass
class Answer:
    """One choice, whether it came whole or as a stream."""

    text: str = ""
    calls: dict[int, dict[str, str]] = field(default_factory=dict)
    ending: str | None = None


class Case(NamedTuple):
    path: str
    body: dict
    is_valid: Callable[[Answer], object] | None = None

    def check(self, reply):
        answers = _read_response(reply) if self.path == RESPONSES else _read_choices(reply)
        assert len(answers) == self.body.get("n", 1), answers
        for answer in answers:
            assert answer.ending, answer
            assert self.is_valid is None or self.is_valid(answer), answer


def chat(random):
    extras = [{}, {"n": 3}, {"top_logprobs": 3}, {"repetition_penalty": 1.2}, {"top_k": 5, "top_p": 0.9}]
    return _chat(random, max_tokens=random.randint(1, 120), **random.choice(extras))


def brief(random):
    return _chat(random, max_tokens=random.randint(1, 8))


def stopped(random):
    stop = random.sample(string.ascii_lowercase, 3)
    body = _sampling(random) | {"prompt": _words(random, 9), "max_tokens": 100, "stop": stop}
    return Case(COMPLETIONS, body, lambda answer: set(stop).isdisjoint(answer.text))


def response(random):
    return Case(RESPONSES, _sampling(random) | {"input": _words(random, 9), "max_output_tokens": 24})


def long_prompt(random):
    prompt = [random.randrange(256) for _ in range(random.randint(CONTEXT // 3, CONTEXT - 8))]
    return Case(COMPLETIONS, _sampling(random) | {"prompt": prompt, "max_tokens": 80, "ignore_eos": True})


def crowded(random):
    """Its choices outgrow the pool together, and may not be compressed, so some must give way."""
    prompt = [random.randrange(256) for _ in range(CONTEXT - 160)]
    options = {"n": 10, "max_tokens": 160, "ignore_eos": True, "pin_fp16": True}
    return Case(COMPLETIONS, _sampling(random) | {"prompt": prompt, **options})


def biased(random):
    """Many choices, each with a bias on every token."""
    biases = {token: random.uniform(-3, 3) for token in range(256)}
    return _chat(random, n=32, logit_bias=biases, top_logprobs=2, max_tokens=6)


def scored(random):
    prompt = [random.randrange(256) for _ in range(CONTEXT // 4)]
    options = {"n": 8, "echo": True, "logprobs": 5, "max_tokens": 2}
    return Case(COMPLETIONS, _sampling(random) | {"prompt": prompt, **options})


def ambiguous(random):
    text = f'root ::= root root | [a-{random.choice("wxyz")} ] | ""'
    options = {"grammar": text, "min_tokens": 8, "max_tokens": 12}
    return _chat(random, lambda answer: re.fullmatch("[a-z ]{8,}", answer.text), **options)


def many_choices(random):
    choices = [_word(random) + _word(random) for _ in range(1500)]
    return _chat(random, lambda answer: answer.text in choices, choice=choices, max_tokens=8)


def endless(random):
    """Far more bytes than the buffers between the engine and a reader hold."""
    return _chat(random, max_tokens=1000, ignore_eos=True, top_logprobs=20, stream=True)


def regex(random):
    pattern = rf"{_word(random)}: (?:[A-Z]{{1,{random.randint(1, 9)}}}|é+)-[0-9]{{2,40}}\."
    thinking = {"chat_template_kwargs": {"enable_thinking": True}, "thinking_budget": 8}
    options = {"regex": pattern, "max_tokens": 48, **random.choice([{}, thinking])}
    return _chat(random, lambda answer: re.fullmatch(pattern, answer.text), **options)


def choice(random):
    choices = [_words(random, 2) for _ in range(5)]
    return _chat(random, lambda answer: answer.text in choices, choice=choices, max_tokens=48)


def grammar(random):
    word = _word(random)
    text = f'root ::= "-"? pair "{word}"\npair ::= "(" pair ")" | [0-9]+'

    def is_valid(answer):
        found = re.fullmatch(rf"-?(\(*)[0-9]+(\)*){word}", answer.text)
        return found and len(found[1]) == len(found[2])

    return _chat(random, is_valid, grammar=text, max_tokens=32, logit_bias={ord("("): 3})


def schema(random):
    wanted = _schema(random)
    form = {"type": "json_schema", "json_schema": {"schema": wanted}}
    options = {"response_format": form, "max_tokens": random.randint(80, 160), "n": random.randint(1, 2)}
    return _chat(random, lambda answer: _fits(answer.text, wanted), **options)


def tools(random):
    offered = [WEATHER, FORECAST, tool(f"do_{_word(random)}", _schema(random))]
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in offered}

    def is_valid(answer):
        calls = list(answer.calls.values())
        if answer.ending == "length":  # a call is never steered to its end
            return all(_fits(call["arguments"], schemas[call["name"]]) for call in calls[:-1])
        return calls and all(_fits(call["arguments"], schemas[call["name"]]) for call in calls)

    return _chat(random, is_valid, tools=offered, tool_choice="required", max_tokens=200)


def malformed(random):
    """A body that must be refused with a 400."""
    body = json.dumps(brief(random).body).encode()
    faults = [
        {"temperature": -1},
        {"messages": [{"content": 7}]},
        {"messages": [{"role": "user", "content": _words(random, CONTEXT)}]},
        {"mirostat": 2},
        {"regex": f"({_word(random)}"},
        {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "absent"}}},
    ]
    broken = [b"", b"[" * 5000, body[: random.randrange(len(body))], random.randbytes(70_000) + b"\xff"]
    return random.choice(broken + [json.loads(body) | fault for fault in faults])


def _chat(random, is_valid=None, **options):
    messages = [
        {"role": "system", "content": random.choice(_PREAMBLES)},
        {"role": "user", "content": _words(random, random.randint(1, 20))},
    ]
    return Case(CHAT, _sampling(random) | {"messages": messages, **options}, is_valid)


def _sampling(random):
    salt = {"cache_salt": _word(random)} if random.random() < 0.1 else {}
    temperature = random.choice([0, 0.7, 1.5])
    return {
        "seed": random.getrandbits(32),
        "temperature": temperature,
        "stream": random.random() < 0.5,
    } | salt


def _word(random):
    return "".join(random.choices(string.ascii_lowercase, k=random.randint(2, 6)))


def _words(random, count):
    return " ".join(_word(random) for _ in range(count))


def _schema(random):
    """Half are new, so that the cache of grammars both hits and evicts."""
    if random.random() < 0.5:
        return closed(a=_VALUES[1], b=_VALUES[2])
    return closed(**{_word(random): value for value in random.sample(_VALUES, 3)})


def _fits(text, wanted):
    return jsonschema.Draft202012Validator(wanted).is_valid(json.loads(text))


def _read_choices(reply):
    documents, answers = reply.documents, {}
    if reply.is_stream:
        assert documents.pop() == "[DONE]"
    for each in (each for document in documents for each in document["choices"]):
        answer = answers.setdefault(each["index"], Answer())
        assert answer.ending is None, "a choice went on after its end"
        message = each.get("message") or each.get("delta") or {"content": each.get("text")}
        answer.text += message["content"] or ""
        answer.ending = each["finish_reason"]
        for place, call in enumerate(message.get("tool_calls", [])):
            whole = answer.calls.setdefault(call.get("index", place), {"name": "", "arguments": ""})
            for part, text in call["function"].items():
                whole[part] += text
    return list(answers.values())


def _read_response(reply):
    last = reply.documents[-1]
    status = last.get("response", last)["status"]
    return [Answer(ending=status if status in ("completed", "incomplete") else None)]
