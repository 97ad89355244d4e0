"""Fields that were meant for other servers: their names for what we do, what we lack, and the unknown."""

from collections.abc import Collection, Mapping
from itertools import islice
from urllib.parse import quote

from shohin.api.http.body import Fields
from shohin.api.http.exchange import current_exchange
from shohin.errors import RequestError
from shohin.runtime.fields import did_you_mean
from shohin.runtime.logs import get_log

log = get_log(__name__)

Harmless = Mapping[str, tuple[object, ...]]  # fields that a route lacks, with the values that ask for nothing

# Our name for each field of llama.cpp, vLLM, SGLang and Ollama. A dot leads into an object.
ALIASES = {
    **dict.fromkeys(["n_predict", "num_predict", "max_new_tokens"], "max_tokens"),
    **dict.fromkeys(["thinking_budget_tokens", "thinking_token_budget"], "thinking_budget"),
    **dict.fromkeys(["guided_json", "structured_outputs.json"], "json_schema"),
    **dict.fromkeys(["guided_regex", "structured_outputs.regex"], "regex"),
    **dict.fromkeys(["guided_choice", "structured_outputs.choice"], "choice"),
    **dict.fromkeys(["guided_grammar", "structured_outputs.grammar", "ebnf"], "grammar"),
    **dict.fromkeys(["guided_json_object", "structured_outputs.json_object"], "json_object"),
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "reasoning.effort": "reasoning_effort",
    "reasoning.max_tokens": "thinking_budget",
    "thinking.budget_tokens": "thinking_budget",
}
# The switches for thinking, each with the value that turns it off.
THINKING_OFF = {
    **dict.fromkeys(["enable_thinking", "think", "reasoning.enabled"], False),
    "thinking.type": "disabled",
}
# Theirs that would change an answer.
LACKING: Harmless = {
    **dict.fromkeys(["dry_multiplier", "dynatemp_range", "mirostat", "mirostat_mode", "n_probs"], (0,)),
    **dict.fromkeys(["no_repeat_ngram_size", "top_a", "xtc_probability"], (0,)),
    **dict.fromkeys(["tfs_z", "typical_p", "add_special_tokens", "skip_special_tokens"], (1,)),
    **dict.fromkeys(["grammar_lazy", "include_stop_str_in_output", "use_beam_search"], (False,)),
    **dict.fromkeys(["bad_words", "documents", "logits_processors", "lora", "stop_token_ids"], ([],)),
    **dict.fromkeys(["allowed_token_ids", "chat_template", "prompt_logprobs", "truncate_prompt_tokens"], ()),
    **dict.fromkeys(["structural_tag", "structured_outputs.structural_tag"], ()),
    **dict.fromkeys(["guided_whitespace_pattern", "structured_outputs.whitespace_pattern"], ()),
    "structured_outputs.disable_any_whitespace": (False,),
    "structured_outputs.disable_additional_properties": (False,),
    "top_n_sigma": (-1, 0),
}

_OBJECTS = ("reasoning", "structured_outputs", "thinking")
_UNSET_BY_MINUS_ONE = ("max_tokens", "max_completion_tokens", "seed", "thinking_budget")
_MOST_NAMED = 16  # in one header
_MOST_LOGGED = 1024  # in a server's life
_NAME_LENGTH = 64


def respell(fields: Fields, known: Collection[str]) -> tuple[Fields, dict[str, str]]:
    """The fields under the `known` names where they have them, and the request's name for each of those."""
    flat = dict(fields)
    for name in _OBJECTS:
        if name not in known and isinstance(flat.get(name), dict):
            flat |= {f"{name}.{key}": value for key, value in flat.pop(name).items() if value is not None}
    ours: Fields = {}
    spellings: dict[str, str] = {}
    for given, value in flat.items():
        name = given
        if given in THINKING_OFF and "reasoning_effort" in known:
            if value != THINKING_OFF[given]:
                continue  # a model that can think does so unasked
            name, value = "reasoning_effort", "none"
        elif given not in known and ALIASES.get(given) in known:
            name = ALIASES[given]
        if name in _UNSET_BY_MINUS_ONE and value == -1:
            value = None
        if ours.setdefault(name, value) != value:
            raise RequestError(f"{spellings[name]} and {given} disagree; give only one", param=given)
        spellings.setdefault(name, given)
    return ours, spellings


class Sieve:
    """Takes from a request what its route knows, and tells the client and the log of the rest."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def keep(self, fields: Fields, known: Collection[str], lacking: Harmless | None = None) -> Fields:
        unknown = []
        for name, value in fields.items():
            if lacking and name in lacking:
                _check_harmless(name, value, lacking[name])
            elif name not in known:
                unknown.append(name)
        self.ignore(unknown, known)
        return {
            name: value for name, value in fields.items() if name in known and name not in (lacking or ())
        }

    def ignore(self, names: Collection[str], known: Collection[str] = ()) -> None:
        shown = [quote(name[:_NAME_LENGTH], safe=":")[:_NAME_LENGTH] for name in islice(names, _MOST_NAMED)]
        if shown:
            headers = current_exchange.get().headers
            earlier = [headers["x-shohin-ignored"]] if "x-shohin-ignored" in headers else []
            headers["x-shohin-ignored"] = ", ".join(earlier + shown)
        for name in shown:
            if name not in self._logged and len(self._logged) < _MOST_LOGGED:
                self._logged.add(name)
                log.warning(f"ignoring {name!r} in this and later requests{did_you_mean(name, known)}")


def _check_harmless(name: str, value: object, harmless: tuple[object, ...]) -> None:
    if value not in harmless:
        taken = f"takes only {' or '.join(map(repr, harmless))}" if harmless else "does not support it"
        raise unsupported(name, taken)


def unsupported(name: str, reason: str) -> RequestError:
    return RequestError(f"{name}: this route {reason}", param=name, code="unsupported_parameter")
