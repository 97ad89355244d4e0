"""Score Shohin, and llguidance alone, on the JSON Schema Test Suite.

python benchmarks/schema_suite.py JSON-Schema-Test-Suite/tests/draft2020-12
"""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path

import llguidance

from shohin.errors import RequestError
from shohin.grammar import Compiler, GrammarVocabulary, Spec

END = 256
VOCABULARY = GrammarVocabulary(
    [bytes([byte]) for byte in range(256)] + [b""], [], [END], lambda text: text.encode()
)
COMPILER = Compiler(VOCABULARY)
COLUMNS = ("schemas compiled", "valid instances accepted", "invalid instances accepted")


def shohin_judge(schema):
    def accepts(text):
        matcher = COMPILER.matcher(Spec(json_schema=schema), max_tokens=100_000)
        return all(map(matcher.consume, text)) and matcher.is_satisfied

    accepts(b"")
    return accepts


def llguidance_judge(schema):
    grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema))
    pristine = llguidance.LLMatcher(VOCABULARY.engine, grammar, log_level=0)
    if pristine.is_error():
        raise RequestError(pristine.get_error())

    def accepts(text):
        matcher = pristine.deep_copy()
        return matcher.try_consume_tokens(list(text)) == len(text) and matcher.is_accepting()

    return accepts


def spellings(data):
    """Ways to write one value. A valid one is tried only in the first; an invalid one must fail in all."""
    for options in ({"ensure_ascii": False}, {"separators": (",", ":")}, {"sort_keys": True}):
        yield json.dumps(data, **options).encode(errors="backslashreplace")


def score(judge, groups, verbose):
    counts, refusals = Counter(), Counter()
    for group in groups:
        try:
            accepts = judge(group["schema"])
        except RequestError as error:
            keyword = re.match(r"JSON Schema: '([^']+)'", str(error))
            refusals[keyword[1] if keyword else error.code] += 1
            if verbose:
                print(f"refused: {group['description']}: {error}")
            continue
        counts[COLUMNS[0]] += 1
        for case in group["tests"]:
            texts = list(spellings(case["data"]))
            accepted = any(map(accepts, texts[:1] if case["valid"] else texts))
            counts[COLUMNS[1 if case["valid"] else 2]] += accepted
            if verbose and accepted != case["valid"]:
                print(f"{'ACCEPTED' if accepted else 'missed'}: {group['description']}: {texts[0].decode()}")
    return counts, refusals


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", type=Path, help="the folder of draft 2020-12 tests")
    parser.add_argument("--verbose", action="store_true", help="list each of Shohin's refusals and misses")
    arguments = parser.parse_args()
    groups = [
        group for path in sorted(arguments.suite.glob("*.json")) for group in json.loads(path.read_bytes())
    ]
    if not groups:
        parser.error(f"there are no tests in {arguments.suite}")
    cases = Counter(case["valid"] for group in groups for case in group["tests"])
    ours, refusals = score(shohin_judge, groups, arguments.verbose)
    theirs, _ = score(llguidance_judge, groups, False)
    print(f"{'':28}{'in suite':>10}{'Shohin':>10}{'llguidance':>12}")
    for column, total in zip(COLUMNS, (len(groups), cases[True], cases[False]), strict=True):
        print(f"{column:28}{total:10}{ours[column]:10}{theirs[column]:12}")
    print("refused by Shohin:", ", ".join(f"{cause} {count}" for cause, count in refusals.most_common()))
    return 1 if ours[COLUMNS[2]] else 0


if __name__ == "__main__":
    sys.exit(main())
