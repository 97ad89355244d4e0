"""One turn of an assistant that may think and call tools: how to ask for it, and how to read it."""

from collections.abc import Mapping, Sequence
from typing import Any

from shohin.chat.calls import CallSplitter
from shohin.chat.dialect import Dialect
from shohin.chat.messages import Message, read_messages
from shohin.chat.options import ChatOptions
from shohin.chat.pictures.reader import PictureReader
from shohin.chat.pictures.sources import listed, may_have_pictures, with_images
from shohin.chat.prompt import instructed, write_prompt
from shohin.chat.reasoning import THINKING_BUDGETS, effort_variables
from shohin.chat.schema import with_schema
from shohin.chat.tools.formats import GENERIC
from shohin.chat.tools.functions import describe_function
from shohin.chat.tools.grammar import tool_language
from shohin.chat.tools.reader import CallReader
from shohin.chat.tools.toolbox import Toolbox
from shohin.errors import RequestError
from shohin.grammar.language import from_schema
from shohin.runtime.admission import ChatPrompt, WasDecoded
from shohin.runtime.constraining import as_constraints, shapes_output
from shohin.runtime.fields import bad_request, parse_fields
from shohin.runtime.options import GenerationOptions

# The generation options that a chat has to reconcile with its tools.
_CLASHING = ("regex", "choice", "grammar", "echo")
_SHAPING = (*_CLASHING, "json_schema", "json_object")
_LENGTHS = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


class Turn:
    """Making one is quick, and checks its options. The work on its messages is left to `write`."""

    def __init__(
        self, dialect: Dialect, messages: Sequence[Mapping[str, Any]], values: dict[str, Any]
    ) -> None:
        """`values` are the fields of `ChatOptions` by name, and any options of the engine's."""
        self._dialect = dialect
        self.options = dict(values)  # what is left for the engine
        own = {name: self.options.pop(name, None) for name in ChatOptions.__struct_fields__}
        self._asked = asked = parse_fields(ChatOptions, own, bad_request)
        self._messages = with_images(messages, asked.images) if listed(asked.images) else messages
        shape = GenerationOptions.parse({name: values.get(name) for name in _SHAPING})
        constraints = as_constraints(values.get("constraints"))
        self._is_exact = shapes_output(shape, constraints)
        self._toolbox = toolbox = _toolbox(asked)
        schema = {"type": "object"} if shape.json_object and shape.json_schema is None else shape.json_schema
        self._schema = None if toolbox.mode == "required" else schema
        self._may_call = toolbox.mode != "none"
        self._answers_in_json = self._may_call and self._schema is not None
        # Without a tag, a call could not be told from an answer in JSON.
        self._form = GENERIC if self._answers_in_json and not dialect.call_format.tag else dialect.call_format
        for name in _CLASHING:
            if self._may_call and getattr(shape, name) not in (None, False):
                raise RequestError(f"{name}: it can go with tools only if tool_choice is 'none'", param=name)
        if self._may_call or (toolbox.withheld and self._form.tag and not self._is_exact):
            answer = None if self._schema is None else from_schema(self._schema)
            language = tool_language(toolbox, self._form, answer)
            self.options |= {
                "json_schema": None,
                "json_object": False,
                "constraints": [*constraints, language],
            }
        if values.get("thinking_budget") is None:
            self.options["thinking_budget"] = THINKING_BUDGETS.get(asked.reasoning_effort)

    @property
    def has_pictures(self) -> bool:
        can_see = self._dialect.language.picture_pixels > 0
        return can_see and may_have_pictures(self._messages)

    def write(self, context: int, was_decoded: WasDecoded = lambda _: False) -> ChatPrompt:
        """The prompt, for a model that takes `context` tokens. This can take a while, on any thread."""
        dialect, asked = self._dialect, self._asked
        messages = read_messages(self._messages, PictureReader(dialect.language, was_decoded))
        continued = asked.continue_final_message and _has_begun(messages[-1])
        if asked.continue_final_message and not continued:
            messages[-1:] = [] if messages[:-1] else [Message("user")]
        if asked.verbosity in _LENGTHS:
            messages = instructed(messages, _LENGTHS[asked.verbosity])
        if self._schema is not None:
            messages = with_schema(messages, self._schema, dialect.language.tokenizer, context // 2)
        variables = effort_variables(asked.reasoning_effort, asked.chat_template_kwargs, dialect.efforts)
        text, pictures = write_prompt(
            dialect, messages, self._toolbox.shown, self._form, variables, continued=continued
        )
        return ChatPrompt(text, is_continued=continued, is_exact=self._is_exact, pictures=pictures)

    def call_splitters(self, choices: int) -> list[CallSplitter]:
        """One for each choice, or none if the model may make no call."""
        return [
            CallSplitter(CallReader(self._form, self._toolbox, first_only=self._answers_in_json))
            for _ in range(choices if self._may_call else 0)
        ]


def _toolbox(asked: ChatOptions) -> Toolbox:
    tools = [describe_function(tool) if callable(tool) else tool for tool in asked.tools]
    choice = describe_function(asked.tool_choice) if callable(asked.tool_choice) else asked.tool_choice
    return Toolbox.parse(tools, choice, parallel=asked.parallel_tool_calls)


def _has_begun(final: Message) -> bool:
    """Whether the message that is to be continued says anything."""
    if final.role != "assistant" or final.calls:
        problem = "the last message must be the assistant's, and make no call"
        raise RequestError(f"continue_final_message: {problem}", param="continue_final_message")
    return bool(final.text or final.reasoning)
