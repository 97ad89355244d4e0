from tests.shipping.surface import PINNED, describe, parse


def facts(sections):
    return set(sections) | {f"{heading}: {line}" for heading, lines in sections.items() for line in lines}


def test_the_names_flags_variables_and_routes_are_those_pinned():
    pinned, actual = facts(parse(PINNED.read_text(encoding="utf-8"))), facts(describe())
    assert sorted(pinned - actual) == [], "users rely on these, and they are gone or changed"
    assert sorted(actual - pinned) == [], "if these are public for good: python -m tests.shipping.surface"
