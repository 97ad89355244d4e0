"""Filling in the middle: the prompt for a gap between two texts."""

import re
from collections.abc import Sequence

import msgspec

from shohin.errors import RequestError
from shohin.models.tokenizer import PLAIN_MARK, any_of
from shohin.runtime.language import Language

# The tokens before the prefix, the suffix and the middle: Qwen's and CodeGemma's, StarCoder's, DeepSeek's.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),
)
_FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")


def markers_of(language: Language) -> tuple[str, str, str] | None:
    return next((each for each in _MARKERS if language.tokenizer.added_tokens.keys() >= set(each)), None)


class Gap(msgspec.Struct, frozen=True):
    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # the name and text of others that the model should see

    def write(self, language: Language) -> str:
        """Only the markers yield tokens of their own: a file may well be about such tokens."""
        added = language.tokenizer.added_tokens
        if (markers := markers_of(language)) is None:
            message = f"{language.model_name} has no fill-in-the-middle tokens, so it can take no suffix"
            raise RequestError(message, param="suffix", code="unsupported_parameter")
        tags = re.compile(f"(?={any_of({*language.control_ids, *(n for n in added if n[0] == '<')})}).")

        def plain(text: str) -> str:
            return tags.sub(rf"\g<0>{PLAIN_MARK}", text)

        separator = next((name for name in _FILE_SEPARATORS if name in added), "\n")
        files = (*self.files, ("untitled", "")) if self.files else ()
        context = "".join(separator + plain(f"{name}\n{text}") for name, text in files)
        return f"{context}{markers[0]}{plain(self.prefix)}{markers[1]}{plain(self.suffix)}{markers[2]}"
