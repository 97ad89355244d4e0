"""From what a caller gives to the inputs of a network. A control token's spelling in a text stays text."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from shohin.errors import RequestError
from shohin.models.architectures.encoding import Input
from shohin.models.encoder import EncoderModel
from shohin.retrieval.settings import EmbedOptions, RerankOptions

_USUAL_PROMPTS = {"query": "", "document": ""}  # so that a program need not know whether a model has them
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"  # Qwen's default
_CHARACTERS_PER_TOKEN = 8  # more than most text has


class Reader:
    """Safe to use from several threads at once."""

    def __init__(self, model: EncoderModel, context_length: int) -> None:
        self._model, self._frame, self._context = model, model.frame, context_length
        self._room = context_length - sum(map(len, (self._frame.before, self._frame.after)))

    def texts(self, inputs: object, options: EmbedOptions) -> Iterator[Input]:
        """`inputs` is a text, or several, each of which may be token ids instead."""
        prompt = self._prompt(options.prompt_name)
        for index, item in enumerate([inputs] if isinstance(inputs, str) else _items(inputs, "input")):
            with _naming("input", index):
                if isinstance(item, str):
                    yield self._single(prompt + item, options.truncate)
                else:
                    yield self._given(item, options.truncate)

    def pairs(self, query: object, documents: object, options: RerankOptions) -> Iterator[Input]:
        if options.instruction is not None and not self._model.is_judge:
            raise RequestError(f"instruction: {self._model.name} takes none", param="instruction")
        with _naming("query"):
            first = self._tokens(self._model.recipe.default_prompt + _text(query))
        question = f"<Instruct>: {options.instruction or _INSTRUCTION}\n<Query>: {query}\n<Document>: "
        with _naming("query"):
            if self._model.is_judge and len(self._tokens(question)) >= self._room:
                raise self._too_long("with its prompt, it leaves no room for a document in", "shorten it")
        for index, document in enumerate(_items(documents, "documents")):
            with _naming("documents", index):
                if self._model.is_judge:
                    yield self._single(question + _text(document), options.truncate)
                else:
                    yield self._pair(first, self._tokens(_text(document)), options.truncate)

    def _prompt(self, name: str | None) -> str:
        prompts = {**_USUAL_PROMPTS, **self._model.recipe.prompts}
        if name is not None and name not in prompts:
            raise RequestError(f"prompt_name: it is none of {', '.join(prompts)}", param="prompt_name")
        return self._model.recipe.default_prompt if name is None else prompts[name]

    def _single(self, text: str, truncate: bool) -> Input:
        tokens = self._tokens(text)
        if len(tokens) > self._room and not truncate:
            raise self._too_long()
        if not (ids := [*self._frame.before, *tokens[: self._room], *self._frame.after]):
            raise RequestError("it is empty")
        return Input(np.array(ids, np.int32))

    def _pair(self, first: list[int], second: list[int], truncate: bool) -> Input:
        """As in transformers, the longer text is cut first, and either may keep half of the room."""
        before, between, after, is_typed = self._frame
        room = self._room - len(between)
        if len(first) + len(second) > room:
            if not truncate:
                raise self._too_long("with the query, it is longer than")
            half = (room + (len(first) > len(second))) // 2
            first = first[: max(half, room - len(second))]
            second = second[: room - len(first)]
        start = [*before, *first, *between]
        return Input(np.array([*start, *second, *after], np.int32), len(start) if is_typed else None)

    def _given(self, item: object, truncate: bool) -> Input:
        """Token ids get nothing added. If they are cut, they keep their closing token."""
        tokens = item.tolist() if isinstance(item, np.ndarray) else item
        if not isinstance(tokens, list | tuple) or not tokens:
            raise RequestError("it must be a text, or a list of one or more token ids")
        if len(tokens) > self._context:
            if not truncate:
                raise self._too_long()
            after = self._frame.after
            kept = after if tuple(tokens[len(tokens) - len(after) :]) == after else ()
            tokens = [*tokens[: self._context - len(kept)], *kept]
        size = self._model.tokenizer.vocab_size
        if not all(isinstance(token, int | np.integer) and 0 <= token < size for token in tokens):
            raise RequestError(f"token ids must be the model's own, from 0 to {size - 1}; or send text")
        return Input(np.array(tokens, np.int32))

    def _tokens(self, text: str) -> list[int]:
        """All of them, or of a far longer text than fits, enough that the cut is well past those that do."""
        length = 2 * self._context * _CHARACTERS_PER_TOKEN
        while True:
            start = text[:length]
            tokens = self._model.tokenizer.encode(start.lower() if self._model.recipe.lowercases else start)
            if length >= len(text) or len(tokens) > 2 * self._context:
                return tokens
            length *= 4

    def _too_long(
        self, problem: str = "it is longer than", advice: str = "shorten it, or set truncate"
    ) -> RequestError:
        limit = f"the {self._context} tokens that {self._model.name} reads"
        return RequestError(f"{problem} {limit}; {advice}", code="context_length_exceeded")


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise RequestError("it must be a text")
    return value


def _items(values: object, name: str) -> Iterable[object]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise RequestError(f"{name}: it must be a list of texts", param=name)
    return values


@contextmanager
def _naming(param: str, index: int | None = None) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        place = param if index is None else f"{param}[{index}]"
        raise RequestError(f"{place}: {error}", param=param, code=error.code) from None
