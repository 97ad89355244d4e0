import json
import re

import jsonschema
import numpy as np
import pytest

from shohin.grammar import ARITHMETIC, JSON, Compiler, GrammarVocabulary, Spec
from shohin.models import load_model
from tests.grammar.test_schema import SCHEMAS

pytestmark = pytest.mark.slow

PATTERNS = [r"[A-Z]{3}-[0-9]{4}", r"\w+@\w+\.com", r"(?s).{5,9}日本", r"(yes|no), because [a-z ]{20,}\."]
CASES = [
    *(
        (Spec(json_schema=each), lambda text, each=each: jsonschema.validate(json.loads(text), each))
        for each in SCHEMAS
    ),
    *((Spec(regex=each), lambda text, each=each: re.fullmatch(each, text).group()) for each in PATTERNS),
    (Spec(grammar=JSON), json.loads),
    (Spec(grammar=ARITHMETIC), lambda text: compile(text, "sum", "eval")),
]


@pytest.fixture(scope="module")
def compiler():
    model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = model.tokenizer
    return Compiler(
        GrammarVocabulary(
            tokenizer.token_bytes, tokenizer.control_tokens, model.stop_tokens, tokenizer.encode
        )
    )


@pytest.mark.parametrize(("spec", "check"), CASES)
def test_random_output_is_valid_at_every_budget(compiler, spec, check):
    vocabulary, rng = compiler.vocabulary, np.random.default_rng(0)
    preference = np.array([4.0 * bool(re.search(rb'["\[\]{},\\]', text)) for text in vocabulary.texts])
    smallest = max(1, compiler.matcher(spec, max_tokens=1000)._rules.start._closer.fewest_tokens)
    for budget in [*range(smallest, smallest + 16), smallest + 60]:
        matcher, output = compiler.matcher(spec, max_tokens=budget), []
        while len(output) < budget and not matcher.is_complete:
            if not (tokens := matcher.forced_tokens(budget - len(output))):
                allowed = vocabulary.tokens_in(matcher.mask())
                tokens = [int(allowed[np.argmax(preference[allowed] / 1.5 + rng.gumbel(size=len(allowed)))])]
            assert all(map(matcher.consume, tokens))
            output += tokens
        check(b"".join(vocabulary.texts[token] for token in output).decode())
