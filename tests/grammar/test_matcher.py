import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shohin.errors import RequestError
from shohin.grammar import (
    ARITHMETIC,
    JSON,
    AllowListConstraint,
    Compiler,
    GrammarConstraint,
    GrammarVocabulary,
    LengthConstraint,
    SequenceConstraint,
    Spec,
    closing,
    compiler,
    language,
)
from shohin.grammar.expressions import concat, literal, repeat
from shohin.grammar.language import CompiledLanguage, Source, from_grammar, from_schema
from shohin.grammar.regex import full_match
from shohin.grammar.schema.writer import json_value
from shohin.kernels.batch import mask_words
from tests.grammar.sampling import (
    COMPILER,
    CONTROL,
    END_THINK,
    OTHER_STOP,
    STOP,
    TEXTS,
    THINK,
    VOCABULARY,
    accepts,
    allowed,
    decode,
    encode,
    generate,
    pick,
    smallest_budget,
)
from tests.grammar.test_schema import SCHEMAS, TREE

PIECES = [b"<th", b"th", b"ink", b".</", b">\n\n", b">{"]
PERSON = Spec(json_schema=TREE)


class EvenTokens:
    def allowed_tokens(self, output):
        return np.arange(len(TEXTS)) % 2 == 0

    def is_satisfied(self, output):
        return len(output) >= 3


def test_nothing_to_enforce_needs_no_matcher():
    assert COMPILER.matcher(Spec(), max_tokens=5) is None


@pytest.mark.parametrize("size", [256, 257, 287, 288])
def test_masks_fit_the_vocabulary(size):
    texts = [b"", *TEXTS[1:size]]
    matcher = Compiler(GrammarVocabulary(texts, [], [0], encode)).matcher(Spec(regex="a*"), max_tokens=9)
    assert matcher.mask().shape == (mask_words(size),) and matcher.mask().dtype == np.uint32
    assert allowed(matcher) == [token for token, text in enumerate(texts) if not text.strip(b"a")]


def test_stop_and_control_tokens_are_never_text():
    matcher = COMPILER.matcher(Spec(regex="<.*>"), max_tokens=99)
    assert not {STOP, OTHER_STOP, CONTROL, THINK, END_THINK} & set(allowed(matcher))
    assert not matcher.consume(OTHER_STOP) and not matcher.consume(len(TEXTS))
    assert all(map(matcher.consume, encode("<b>"))) and not matcher.is_complete
    assert matcher.consume(OTHER_STOP) and matcher.is_complete and not matcher.consume(STOP)
    matcher.rollback(1)
    assert matcher.consume(ord("x")) and not matcher.is_satisfied


@pytest.mark.parametrize("reasoning", ["off", "open", "optional"])
@pytest.mark.parametrize(
    "spec", [PERSON, Spec(grammar=ARITHMETIC), Spec(regex="hello (a|bc){2}", min_tokens=3)]
)
def test_drafting_and_rolling_back_leave_no_trace(spec, reasoning):
    for seed in range(4):
        budget = smallest_budget(spec, reasoning=reasoning) + 5 * seed
        plain, drafting = (COMPILER.matcher(spec, max_tokens=budget, reasoning=reasoning) for _ in range(2))
        rng = np.random.default_rng(seed)
        for left in range(budget, 0, -1):
            drafted = drafting.forced_tokens(min(left, 2))
            assert all(map(drafting.consume, drafted))
            while len(drafted) < min(left, 5) and drafting.consume(token := pick(drafting, rng)):
                drafted.append(token)
            drafting.rollback(len(drafted))
            assert allowed(drafting) == allowed(plain) and drafting.was_steered == plain.was_steered
            if plain.is_complete:
                break
            token = pick(plain, rng)
            assert plain.consume(token) and drafting.consume(token)
        assert plain.is_satisfied


def test_forced_tokens_spell_what_must_follow():
    matcher = COMPILER.matcher(Spec(regex="hello world(a|b)"), max_tokens=50)
    assert matcher.forced_tokens(8) == encode("hello world") and matcher.forced_tokens(1) == encode("hello")
    assert ord("h") in allowed(matcher)
    assert COMPILER.matcher(Spec(constraints=[SequenceConstraint([5, 6])]), max_tokens=9).forced_tokens(
        8
    ) == [5, 6]


def test_forced_tokens_consume_nothing_when_a_constraint_fails_partway():
    class Brittle(EvenTokens):
        def allowed_tokens(self, output):
            return [(5, 6)[len(output)]]

    matcher = COMPILER.matcher(Spec(constraints=[Brittle()]), max_tokens=9)
    with pytest.raises(RequestError, match="IndexError"):
        matcher.forced_tokens(8)
    assert matcher.consume(5)


def test_an_ample_budget_changes_nothing_and_runs_no_second_parser(monkeypatch):
    monkeypatch.delattr(closing.GrammarCloser, "advance")
    for spec in (Spec(json_object=True), Spec(json_schema=SCHEMAS[4]), Spec(grammar=ARITHMETIC)):
        tokens, matcher = generate(spec, 20_000)
        assert matcher.is_complete and not matcher.was_steered
        assert tokens == generate(spec, 20_000, close_on_length=False)[0]


@pytest.mark.parametrize("source", [*map(from_schema, SCHEMAS), from_grammar(JSON), from_grammar(ARITHMETIC)])
def test_slack_is_never_less_than_an_ending_needs(source):
    closer = CompiledLanguage(source, VOCABULARY).closer
    for seed in range(4):
        state, slack = closer.start, closer.slack - closer.weights.max()
        for token in generate(Spec(constraints=[source]), 60, seed, close_on_length=False)[0]:
            state, slack = closer.advance(state, token), slack + closer.weights[token]
            assert len(state.ending) <= slack


def test_steering_is_reported_and_can_be_turned_off():
    spec = Spec(regex="[0-9]{20,}!")
    tokens, matcher = generate(spec, smallest_budget(spec))
    assert decode(tokens).endswith("!") and matcher.was_steered
    _, matcher = generate(Spec(regex="[x-z]{3}"), 3)
    assert matcher.is_complete and not matcher.was_steered
    tokens, matcher = generate(spec, 2, close_on_length=False)
    assert len(tokens) == 2 and not matcher.is_satisfied and not matcher.was_steered


def test_steering_is_the_same_whatever_is_remembered(monkeypatch):
    def masks():
        matcher = Compiler(VOCABULARY).matcher(Spec(json_schema={"minItems": 3}), max_tokens=12)
        return [(allowed(matcher), matcher.consume(token)) for token in encode('[[1],"a",{}]')]

    expected = masks()
    monkeypatch.setattr(closing, "_MAX_REMEMBERED", 5)
    assert masks() == expected and all(taken for _, taken in expected)


def test_steering_that_takes_too_much_work_fails_at_one_place_however_often_it_is_tried(monkeypatch):
    monkeypatch.setattr(closing, "_MASK_WORK", 2500)
    spec = Spec(grammar='root ::= root " "? root | "(" root ")" | [a-c]')
    shared, lengths = Compiler(VOCABULARY), set()
    for remembered in (30_000, 30_000, 30_000, 5):
        monkeypatch.setattr(closing, "_MAX_REMEMBERED", remembered)
        matcher, taken = shared.matcher(spec, max_tokens=40), []
        with pytest.raises(RequestError, match=r"too complex: .* raise max_tokens"):
            taken += (matcher.consume(token) for token in b"(" + b"a" * 38)
        lengths.add(len(taken))
    assert len(lengths) == 1 and min(lengths) > 0


NAMES = ["", "a", "ab", "abc", "aab ba", "hello", "hello world", "hello worlds!", "é日本", "10", "123"]


@pytest.mark.parametrize(
    "spec",
    [
        Spec(json_schema={"type": "array", "minItems": 2, "items": {"enum": NAMES[2:]}}),
        Spec(json_schema={"enum": [*NAMES, 10, 1023, None]}),
        Spec(json_schema={"properties": dict.fromkeys(NAMES, True), "required": ["ab"], "maxProperties": 2}),
        Spec(regex=f"({'|'.join(NAMES)})(ba|bb|c+)(hello)?"),
    ],
)
def test_fixed_texts_are_steered_as_the_parser_would_steer_them(spec, monkeypatch):
    def masks():
        fresh, seen = Compiler(VOCABULARY), []
        for seed in range(12):
            matcher, rng = fresh.matcher(spec, max_tokens=least + seed % 4), np.random.default_rng(seed)
            while not matcher.is_complete:
                seen.append(allowed(matcher))
                assert matcher.consume(pick(matcher, rng))
        return seen

    least = smallest_budget(spec)
    expected = masks()
    monkeypatch.setattr(closing.GrammarCloser, "_listed_endings", lambda *_: {})
    assert masks() == expected


def test_steering_a_long_enum_makes_no_state_for_each_value():
    matcher = COMPILER.matcher(Spec(json_schema={"enum": [f"{n} hello" for n in range(900)]}), max_tokens=5)
    assert matcher.consume(ord('"')) and ord("9") in allowed(matcher) and matcher.consume(ord("9"))
    assert ord("9") not in allowed(matcher) and len(matcher._cursor._closer._parser) < 5


def test_a_pattern_that_fails_one_request_still_serves_others(monkeypatch):
    monkeypatch.setattr(language, "_MAX_LEXER_STATES", 60)
    shared, spec = Compiler(VOCABULARY), Spec(regex="xy|z-[a-c]*a[a-c]{90}")
    before, failing = (shared.matcher(spec, max_tokens=999) for _ in range(2))
    with pytest.raises(RequestError, match="too complex"):
        all(map(failing.consume, b"z-" + b"ab" * 50))
    for matcher in (before, shared.matcher(spec, max_tokens=999)):
        assert all(map(matcher.consume, b"xy")) and matcher.is_complete


def test_a_long_answer_does_not_use_up_the_lexer(monkeypatch):
    monkeypatch.setattr(language, "_MAX_LEXER_STATES", 900)
    matcher = Compiler(VOCABULARY).matcher(Spec(regex="[^é]{200}"), max_tokens=9999)
    first = matcher._cursor._parser
    assert all(map(matcher.consume, b"a" * 200)) and matcher.is_complete and first.is_error()


@pytest.mark.parametrize("budget", range(2, 7))
def test_exactly_the_choices_that_fit_can_be_reached(budget):
    rng = np.random.default_rng(0)
    words = ["hello", " world", "x", "y", "é", "z!"]
    choices = {"".join(rng.choice(words, rng.integers(2, 6))) for _ in range(150)}
    matcher, reached = COMPILER.matcher(Spec(choice=sorted(choices)), max_tokens=budget), set()

    def explore(tokens):
        for token in allowed(matcher):
            if token == STOP:
                reached.add(decode(tokens))
            elif token < STOP:
                assert len(tokens) < budget and matcher.consume(token)
                explore([*tokens, token])
                matcher.rollback(1)

    explore([])
    assert reached == {choice for choice in choices if len(encode(choice)) <= budget}


def test_an_allow_list_that_loses_a_sequence_to_the_budget_counts_as_steered():
    spec = Spec(constraints=[AllowListConstraint([b"no", b"yes"])])
    assert [generate(spec, budget)[1].was_steered for budget in (2, 3)] == [True, False]


def test_twins_share_their_first_mask_and_then_part():
    first = COMPILER.matcher(Spec(choice=["ax", "by"]), max_tokens=2)
    second = first.twin()
    assert second.mask() is first.mask() and first.consume(ord("a")) and second.consume(ord("b"))
    assert (allowed(first), allowed(second)) == ([ord("x")], [ord("y")])


def test_a_budget_that_nothing_fits_is_refused_with_both_numbers():
    with pytest.raises(RequestError, match="takes 3 tokens, but at most 2 ") as caught:
        COMPILER.matcher(Spec(choice=["hello world!"]), max_tokens=2)
    assert caught.value.param == "max_tokens"
    with pytest.raises(RequestError, match="takes 4 tokens, but at most 3 "):
        COMPILER.matcher(Spec(choice=["hello world!"]), max_tokens=3, reasoning="open")
    with pytest.raises(RequestError, match="min_tokens asks for 5 tokens, but at most 4 "):
        COMPILER.matcher(Spec(min_tokens=5), max_tokens=4)


@pytest.mark.parametrize(
    "spec", [PERSON, Spec(grammar=ARITHMETIC), Spec(constraints=[SequenceConstraint(b"abc")])]
)
def test_thinking_is_free_and_ends_in_time(spec):
    smallest = smallest_budget(spec, reasoning="open")
    assert set(range(len(TEXTS))) - set(allowed(COMPILER.matcher(spec, max_tokens=99, reasoning="open"))) == {
        STOP,
        OTHER_STOP,
    }
    for budget in range(smallest, smallest + 15):
        tokens, matcher = generate(spec, budget, reasoning="open")
        assert END_THINK in tokens and matcher.is_satisfied and not matcher.is_thinking


def test_thinking_may_open_only_first_and_only_with_room():
    spec = Spec(regex="a+")
    matcher = COMPILER.matcher(spec, max_tokens=50, reasoning="optional", thinking_budget=2)
    assert matcher.consume(ord("a")) and not matcher.consume(THINK)
    matcher.rollback(1)
    assert all(map(matcher.consume, [THINK, 1, 2])) and allowed(matcher) == [END_THINK]
    assert THINK in allowed(COMPILER.matcher(spec, max_tokens=3, reasoning="optional"))
    assert THINK not in allowed(COMPILER.matcher(spec, max_tokens=2, reasoning="optional"))


SPELT = Compiler(
    GrammarVocabulary([*TEXTS[:THINK], *PIECES], [CONTROL], [STOP, OTHER_STOP], encode, "<think>", "</think>")
)


def spelt(*pieces):
    return [token for each in pieces for token in ([THINK + PIECES.index(each)] if each in PIECES else each)]


@pytest.mark.parametrize("opening", [[b"<th", b"ink", b">\n\n"], [b"<think>"]])
@pytest.mark.parametrize("closing", [[b".</", b"th", b"ink", b">\n\n"], [b"<</think>"]])
def test_a_spelt_tag_counts_however_it_is_tokenized(opening, closing):
    matcher = SPELT.matcher(Spec(regex="<t+o|{}"), max_tokens=99, reasoning="optional")
    thought = spelt(*opening, b"a </thin> b", *closing)
    assert all(map(matcher.consume, thought[:-1])) and matcher.is_thinking
    assert not matcher.consume(*spelt(b">{")) and not matcher.consume(STOP)
    assert matcher.consume(thought[-1]) and allowed(matcher) == [ord("<"), ord("{")]
    matcher.rollback(len(thought))
    assert all(map(matcher.consume, b"<t")) and allowed(matcher) == [*b"hot"]
    assert all(map(matcher.consume, b"hink>")) and matcher.is_thinking
    matcher.rollback(5)
    assert all(map(matcher.consume, b"to")) and matcher.is_complete


@pytest.mark.parametrize("reasoning", ["open", "optional"])
def test_spelt_thinking_ends_in_time(reasoning):
    thoughts = 0
    for budget in range(9, 40):
        matcher, text = SPELT.matcher(Spec(regex="[0-9]{3}"), max_tokens=budget, reasoning=reasoning), b""
        rng = np.random.default_rng(budget)
        for _ in range(budget):
            if not matcher.is_complete:
                tokens = allowed(matcher)
                token = int(
                    rng.choice([each for each in tokens if each >= THINK or each in [*b"</>"]] or tokens)
                )
                assert matcher.consume(token)
                text += SPELT.vocabulary.texts[token]
        thought, _, answer = text.rpartition(b"</think>")
        assert re.fullmatch(rb"\n*[0-9]{3}", answer) and b"</think>" not in thought
        thoughts += bool(thought)
    assert thoughts > 20


@pytest.mark.parametrize(
    ("spec", "budget", "slow"),
    [
        (PERSON, 20, False),
        (Spec(grammar=JSON), 9, False),
        (Spec(regex="[a-z]"), 1, False),
        (Spec(grammar='root ::= root root | [a-z ] | ""'), 9, False),
        (Spec(grammar='root ::= root " "? root | [a-z]'), 99, True),
        (Spec(grammar='root ::= root " "? root | [a-z] | ""'), 99, True),
        (Spec(regex="[a-z]*[a-m][a-z]{9}"), 9, True),
        (Spec(regex="[a-z]*[a-m][a-z]{9}"), 99, False),
        (Spec(regex="([a-z]{1,9} ){3}"), 9, False),
        (Spec(choice=[f"choice {n}" for n in range(2000)]), 99, False),
        (Spec(choice=[f"choice {n}" for n in range(2000)]), 9, True),
        (Spec(constraints=[EvenTokens()]), 99, True),
        (Spec(constraints=[SequenceConstraint([5])]), 99, False),
    ],
)
def test_which_masks_may_be_slow(spec, budget, slow):
    assert COMPILER.matcher(spec, max_tokens=budget).may_be_slow == slow


def test_lengths():
    matcher = COMPILER.matcher(Spec(min_tokens=1), max_tokens=9)
    assert STOP not in allowed(matcher) and matcher.consume(1) and matcher.mask() is None
    matcher = COMPILER.matcher(Spec(constraints=[LengthConstraint(1, 2, stop_token=7)]), max_tokens=9)
    assert not matcher.consume(7) and matcher.consume(1) and 7 in allowed(matcher)
    assert matcher.consume(1) and matcher.is_complete and allowed(matcher) == [7, STOP, OTHER_STOP]
    spec = Spec(constraints=[GrammarConstraint(JSON), LengthConstraint(maximum=4)])
    for seed in range(10):
        tokens, _ = generate(spec, 100, seed)
        assert len(tokens) <= 4
        json.loads(decode(tokens))


def test_allow_lists_keep_only_sequences_that_suit_everything():
    listed = AllowListConstraint([b"ab", b"ax", b"b", b"abbbb", [*b"bb", STOP]])
    spec = Spec(regex="[ab]+", min_tokens=2, constraints=[listed])
    assert {decode(generate(spec, 4, seed)[0]) for seed in range(20)} == {"ab", "bb"}
    with pytest.raises(RequestError, match="no allowed sequence"):
        COMPILER.matcher(Spec(constraints=[listed, SequenceConstraint(b"c")]), max_tokens=9)
    with pytest.raises(RequestError, match="outside the vocabulary"):
        COMPILER.matcher(Spec(constraints=[SequenceConstraint([-1])]), max_tokens=9)


def test_own_constraints_combine_with_a_regex():
    tokens, _ = generate(Spec(regex="[d-k]*", constraints=[EvenTokens()]), 50)
    assert re.fullmatch("[dfhj]{3,}", decode(tokens))


@pytest.mark.parametrize(
    "answer", [lambda: 1 / 0, lambda: [10**9], lambda: [1.5], lambda: np.ones(3, bool), list]
)
def test_a_failing_constraint_is_a_request_error(answer):
    constraint = EvenTokens()
    constraint.allowed_tokens = lambda output: answer()
    with pytest.raises(RequestError) as caught:
        generate(Spec(constraints=[constraint]), 5)
    assert caught.value.code == "constraint_failed"


def test_two_descriptions_of_the_text_are_refused():
    with pytest.raises(RequestError, match="regex and choice"):
        COMPILER.matcher(Spec(regex="a", choice=["a"]), max_tokens=5)


def test_threads_share_a_bounded_cache(monkeypatch):
    compiled = []
    monkeypatch.setattr(
        compiler, "CompiledLanguage", lambda *each: compiled.append(each[0].key) or CompiledLanguage(*each)
    )
    shared = Compiler(VOCABULARY, cache_size=2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: shared.matcher(Spec(regex="a"), max_tokens=5), range(16)))
        for text in pool.map(lambda seed: decode(generate(Spec(json_object=True), 15, seed)[0]), range(16)):
            assert isinstance(json.loads(text), dict)
    for pattern in "bacab":
        shared.matcher(Spec(regex=pattern), max_tokens=5)
    assert [key for key in compiled if len(key) == 1] == list("abcb")


def test_languages_can_be_put_together():
    """Free text, in which an opening tag must be followed by JSON and a closing tag."""

    def build():
        text = full_match("(?s)(?!.*<b>).*")
        call = concat(literal("<b>"), json_value(TREE), literal("</b>"))
        return concat(text, repeat(concat(call, text)))

    spec = Spec(constraints=[Source("tools", "tagged", build)])
    assert accepts(spec, 'a <<b>{"name":"</b>","children":[]}</b> <b') and accepts(spec, "<b")
    assert not accepts(spec, "a <b>{}</b>") and not accepts(spec, "<b>")
