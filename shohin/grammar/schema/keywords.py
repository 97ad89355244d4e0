"""What each keyword means, and what its failing means, as shapes.

With both, `not`, `oneOf` and `if` can be rewritten exactly as alternatives.
"""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from shohin.errors import RequestError
from shohin.grammar.budget import spend
from shohin.grammar.expressions import MAX_COUNT, Expr, complement, either
from shohin.grammar.regex import PatternError
from shohin.grammar.schema import numbers, strings
from shohin.grammar.schema.conditions import (
    Condition,
    all_members,
    all_of,
    any_of,
    cannot_fail,
    listed_items,
    of_type,
    on_kind,
    other_members,
    requiring,
    rest_of_items,
    schema_for,
    spelled_as,
)
from shohin.grammar.schema.document import IMPOSSIBLE, Claim, Document, Node
from shohin.grammar.schema.shapes import (
    EVERYTHING,
    FREE,
    KINDS,
    Claims,
    Items,
    Members,
    Shape,
    Tally,
    intersection,
    only,
    provided,
    union,
)

_SIZES = {"Length": "string", "Items": "array", "Properties": "object"}
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_CONDITIONAL = ("anyOf", "oneOf", "if", "dependentSchemas", "dependencies", "$dynamicRef")
_DISJOINT_DEPTH = 3


class Reader:
    def __init__(self, document: Document, *, lenient: bool = False) -> None:
        """If `lenient`, any value may count as meeting or as failing a keyword that cannot be enforced."""
        self.lenient = lenient
        self._document = document
        self._known: dict[Claim, list[Shape]] = {}
        self._open: set[Claim] = set()
        self._tags: dict[Shape, dict[str, frozenset[Any]]] = {}
        self._patterns: dict[tuple[str, bool], Expr] = {}

    def shapes(self, claims: Claims) -> list[Shape]:
        """The values that meet all the claims."""
        return intersection(map(self._read, claims))

    def refuse(self, *errors: RequestError) -> None:
        if errors and not self.lenient:
            raise errors[0]

    def pattern(self, pattern: str, holds: bool = True) -> Expr:
        if (pattern, holds) not in self._patterns:
            self._patterns[pattern, holds] = strings.matching(pattern, holds=holds, javascript=self.lenient)
        return self._patterns[pattern, holds]

    def claims_on(self, shape: Shape, name: str) -> Claims:
        """Those of `shape.members` that apply to one key."""
        spend(len(shape.members))
        key = strings.spelled(name)
        return tuple(
            each.claim
            for each in shape.members
            if name not in each.spared_names
            and (each.pattern is None or not self.pattern(each.pattern, False).matches(key))
            and not any(self.pattern(pattern).matches(key) for pattern in each.spared_patterns)
        )

    def _read(self, claim: Claim) -> list[Shape]:
        node, holds = claim
        if claim in self._open:
            raise node.error("$ref", "leads back here without going into a member or an item")
        if claim not in self._known:
            node.check()
            self._open.add(claim)
            if isinstance(node.schema, bool):
                self._known[claim] = EVERYTHING if node.schema == holds else []
            else:
                condition = all_of(self._conditions(node))
                if node.schema.get("nullable"):
                    condition = any_of([condition, of_type(node, ["null"])])
                self._known[claim] = condition.met() if holds else condition.failed()
            self._open.remove(claim)
        return self._known[claim]

    def _conditions(self, node: Node) -> Iterator[Condition]:
        # Own properties lead, as members are written in the order in which they are first named.
        for keyword in sorted(node.schema, key=lambda keyword: keyword != "properties"):
            spend(2)
            try:
                for read in (self._logic, self._scalars, self._arrays, self._objects):
                    yield from read(node, keyword, node.schema[keyword])
            except RequestError as error:
                self.refuse(error)
                yield Condition(lambda: EVERYTHING, lambda: EVERYTHING)

    def _satisfies(self, claim: Claim) -> Condition:
        return Condition(lambda: self._read(claim), lambda: self._read(~claim))

    def _logic(self, node: Node, keyword: str, value: Any) -> Iterator[Condition]:
        match keyword:
            case "$ref":
                yield self._satisfies(Claim(self._document.follow(node)))
            case "$dynamicRef" | "$recursiveRef":
                raise node.error(keyword, "is not supported")
            case "not":
                yield self._satisfies(~Claim(node[keyword]))
            case "allOf":
                yield from (self._satisfies(Claim(each)) for each in node[keyword])
            case "anyOf":
                yield any_of([self._satisfies(Claim(each)) for each in node[keyword]])
            case "oneOf":
                branches = [Claim(each) for each in node[keyword]]
                yield Condition(lambda: self._exactly_one(node, branches), lambda: self._not_one(branches))
            case "if":
                for branch, applies in (("then", True), ("else", False)):
                    if branch in node.schema:
                        otherwise = self._satisfies(Claim(node["if"], not applies))
                        yield any_of([otherwise, self._satisfies(Claim(node[branch]))])
            case "type":
                yield of_type(node, [value] if isinstance(value, str) else value)
            case "const" | "enum":
                yield self._among(node, [value] if keyword == "const" else value)

    def _exactly_one(self, node: Node, branches: list[Claim]) -> list[Shape]:
        # The keywords beside oneOf often supply the type or the `required` that tells its branches apart.
        beside = {key: node.schema[key] for key in ("type", "required") if key in node.schema}
        context = self._read(Claim(Node(beside, node.path)))
        found = []
        for index, branch in enumerate(branches):
            shapes = intersection([self._read(branch), context])
            for rival in branches[:index] + branches[index + 1 :]:
                shapes = [each for shape in shapes for each in self._without(shape, rival)]
            found.append(shapes)
        return union(found)

    def _without(self, shape: Shape, rival: Claim) -> list[Shape]:
        if all(self._disjoint(shape, other) for other in self._read(rival)):
            return [shape]
        return intersection([[shape], self._read(~rival)])

    def _not_one(self, branches: list[Claim]) -> list[Shape]:
        pairs = ((one, other) for index, one in enumerate(branches) for other in branches[:index])
        return union([self.shapes(tuple(~each for each in branches)), *map(self.shapes, pairs)])

    def _disjoint(self, one: Shape, other: Shape) -> bool:
        if one.kind != other.kind:
            return True
        spend(2)
        ours, theirs = self._tags_of(one), self._tags_of(other)
        if any(name in theirs and values.isdisjoint(theirs[name]) for name, values in ours.items()):
            return True
        return self._empty(intersection([[one], [other]]), _DISJOINT_DEPTH)

    def _tags_of(self, shape: Shape) -> dict[str, frozenset[Any]]:
        """Required members that must be one of some strings, which is how most branches differ."""
        if shape not in self._tags:
            self._tags[shape] = {}
            for name, (node, holds) in shape.properties:
                spend()
                if holds and name in shape.required and isinstance(node.schema, dict):
                    listed = node.schema.get("enum", [node.schema.get("const")])
                    if node.schema.get("nullable"):
                        continue
                    if isinstance(listed, list) and all(isinstance(each, str) for each in listed):
                        self._tags[shape][name] = frozenset(listed)
        return self._tags[shape]

    def _empty(self, shapes: list[Shape], depth: int) -> bool:
        """Whether a look at required members and first items shows that no value has these shapes."""

        def inner(shape: Shape) -> Iterator[Claims]:
            for name in shape.required:
                spend(len(shape.properties) // 8)
                yield (
                    *(claim for key, claim in shape.properties if key == name),
                    *self.claims_on(shape, name),
                )
            if shape.kind == "array" and shape.low:
                yield shape.claims_at(0)

        def impossible(claims: Claims) -> bool:
            readable = tuple(claim for claim in claims if not self._is_being_read(claim))
            return depth > 0 and self._empty(self.shapes(readable), depth - 1)

        return all(any(map(impossible, inner(shape))) for shape in shapes)

    def _is_being_read(self, claim: Claim) -> bool:
        """Whether reading this claim might lead to one that is half read, as in a recursive schema."""
        nodes = [claim.node]
        for node in nodes:
            spend()
            if Claim(node) in self._open or ~Claim(node) in self._open:
                return True
            if isinstance(node.schema, dict) and not {Claim(node), ~Claim(node)} <= self._known.keys():
                nodes += [each for each in self._in_place(node, conditional=True) if each not in nodes]
        return False

    def _in_place(self, node: Node, *, conditional: bool) -> Iterator[Node]:
        """The schemas that apply to the same value as `node`."""
        node.check()
        if "$ref" in node.schema:
            yield self._document.follow(node)
        lists = ("allOf", "anyOf", "oneOf", "dependentSchemas") if conditional else ("allOf",)
        yield from (each for keyword in lists if keyword in node.schema for each in node[keyword])
        if conditional:
            yield from (node[keyword] for keyword in ("not", "if", "then", "else") if keyword in node.schema)

    def _among(self, node: Node, values: list[Any]) -> Condition:
        spend(len(values))
        texts = frozenset(value for value in values if isinstance(value, str))
        amounts = frozenset(numbers.exact(value) for value in values if type(value) in (int, float))
        words = {str(value).lower() for value in values if isinstance(value, bool)}
        words |= {"null"} if None in values else set()
        listed: dict[str, frozenset[str] | frozenset[Decimal]] = {"string": texts, "number": amounts}

        def met() -> list[Shape]:
            found = [Shape(kind, values=allowed) for kind, allowed in listed.items() if allowed]
            return found + [FREE[kind] for kind in KINDS if kind in words]

        def failed() -> list[Shape]:
            others = {"string": strings.other_than(texts)} if texts else {}
            others |= {"number": complement(either(*map(numbers.equal_to, amounts)))} if amounts else {}
            kinds = (kind for kind in KINDS if kind not in words)
            return [Shape(kind, texts=(others[kind],)) if kind in others else FREE[kind] for kind in kinds]

        nested = (Node(schema_for(value), node.path) for value in values if isinstance(value, list | dict))
        return any_of([Condition(met, failed), *(self._satisfies(Claim(each)) for each in nested)])

    def _scalars(self, node: Node, keyword: str, value: Any) -> Iterator[Condition]:
        if keyword[:3] in ("min", "max") and (kind := _SIZES.get(keyword[3:])):
            size = int(value)
            if keyword.startswith("max"):
                # Generated schemas often say 2**31 - 1 for no limit; no output comes near the lower one.
                yield on_kind(kind, {"high": min(size, MAX_COUNT)}, {"low": size + 1, "counted": (node,)})
            elif size:
                yield on_kind(kind, {"low": size, "counted": (node,)}, {"high": size - 1})
        elif keyword in _BOUNDS and not isinstance(value, bool):
            lower = keyword.endswith("inimum")
            exclusive = keyword[0] == "e" or node.schema.get(f"exclusive{keyword.title()}") is True
            bound = numbers.Bound(numbers.exact(value), lower, exclusive)
            yield on_kind("number", {"bounds": (bound,)}, {"bounds": (~bound,)})
        elif keyword == "multipleOf":
            if (multiples := numbers.multiple_of(numbers.exact(value))) is None:
                raise node.error(keyword, f"has more than {numbers.MAX_STEP_DIGITS} significant digits")
            yield spelled_as("number", multiples)
        elif keyword == "pattern":
            self._check_pattern(node, keyword, value)
            yield Condition(
                lambda: provided("string", texts=(self.pattern(value),)),
                lambda: only("string", texts=(self.pattern(value, False),)),
            )
        elif keyword == "format" and value in strings.UNSUPPORTED_FORMATS:
            yield on_kind(
                "string", {"refusals": (node.error(keyword, f"is {value!r}, which is not supported"),)}
            )
        elif keyword == "format" and (text := strings.formatted(value)):
            # Many validators ignore formats, so no value may count on failing one.
            yield on_kind("string", {"texts": (text,)}, cannot_fail(node, keyword))

    def _check_pattern(self, node: Node, keyword: str, pattern: str) -> None:
        try:
            self.pattern(pattern)
        except PatternError as error:
            raise node.error(keyword, f"cannot be enforced: {error}") from None

    def _arrays(self, node: Node, keyword: str, value: Any) -> Iterator[Condition]:
        schema = node.schema
        if keyword == "prefixItems" or (keyword == "items" and isinstance(value, list)):
            for index, claim in enumerate(map(Claim, node[keyword])):
                met, failed = Items(claim, index, index + 1), Items(~claim, index, index + 1)
                yield on_kind("array", {"items": (met,)}, {"items": (failed,), "low": index + 1})
        elif keyword == "items" or (keyword == "additionalItems" and isinstance(schema.get("items"), list)):
            yield rest_of_items(node[keyword], listed_items(schema))
        elif keyword == "unevaluatedItems" and value is not True:
            schemas = self._evaluating(node, keyword, (*_CONDITIONAL, "contains"))
            if not any(isinstance(each.get("items"), dict | bool) for each in schemas):
                yield rest_of_items(node[keyword], max(map(listed_items, schemas), default=0))
        elif keyword == "contains":
            claim = Claim(node[keyword])
            if low := int(schema.get("minContains", 1)):
                yield on_kind(
                    "array", {"tallies": (Tally(claim, low, None),)}, {"tallies": (Tally(claim, 0, low - 1),)}
                )
            if "maxContains" in schema:
                high = int(schema["maxContains"])
                yield on_kind(
                    "array",
                    {"tallies": (Tally(claim, 0, high),)},
                    {"tallies": (Tally(claim, high + 1, None),)},
                )
        elif keyword == "uniqueItems" and value:
            yield on_kind("array", {"unique": (node,)}, cannot_fail(node, keyword) | {"low": 2})

    def _objects(self, node: Node, keyword: str, value: Any) -> Iterator[Condition]:
        match keyword:
            case "properties":
                named = tuple(zip(value, map(Claim, node[keyword]), strict=True))
                yield Condition(
                    lambda: provided("object", properties=named),
                    lambda: [
                        Shape("object", properties=((key, ~each),), required=(key,)) for key, each in named
                    ],
                )
            case "required":
                yield requiring(node, keyword, value)
            case "dependentRequired" | "dependentSchemas" | "dependencies":
                for name, needs in value.items():
                    absent = on_kind("object", {"properties": ((name, IMPOSSIBLE),)}, {"required": (name,)})
                    if isinstance(needs, list):
                        yield any_of([absent, requiring(node, keyword, needs)])
                    else:
                        yield any_of([absent, self._satisfies(Claim(node[keyword][name]))])
            case "patternProperties":
                for pattern in value:
                    self._check_pattern(node, keyword, pattern)
                    yield all_members(node, keyword, Members(Claim(node[keyword][pattern]), pattern))
            case "additionalProperties":
                yield self._others(node, keyword, [node.schema])
            case "unevaluatedProperties" if value is not True:
                schemas = self._evaluating(node, keyword, _CONDITIONAL)
                if not any("additionalProperties" in each for each in schemas):
                    yield self._others(node, keyword, schemas)
            case "propertyNames":
                yield on_kind(
                    "object", {"names": (Claim(node[keyword]),)}, cannot_fail(node, keyword) | {"low": 1}
                )

    def _others(self, node: Node, keyword: str, schemas: list[dict[str, Any]]) -> Condition:
        members = other_members(node[keyword], schemas)
        for pattern in members.spared_patterns:
            self._check_pattern(node, "patternProperties", pattern)
        return all_members(node, keyword, members)

    def _evaluating(self, node: Node, keyword: str, conditional: tuple[str, ...]) -> list[dict[str, Any]]:
        """The schemas whose keywords count as evaluated, if that does not depend on the value."""
        nodes, schemas = [node], []
        for each in nodes:
            spend(len(nodes))
            if not isinstance(each.schema, dict):
                continue
            if each is not node and keyword in each.schema:
                return [{"additionalProperties": True, "items": True}]
            if found := next((key for key in conditional if key in each.schema), None):
                raise node.error(keyword, f"is not supported together with {found!r}")
            schemas.append(each.schema)
            nodes += [inner for inner in self._in_place(each, conditional=False) if inner not in nodes]
        return schemas
