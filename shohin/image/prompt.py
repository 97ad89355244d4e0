"""From a prompt to the fixed number of tokens that the text encoder reads."""

from dataclasses import dataclass
from pathlib import Path

from shohin.errors import ModelError, RequestError
from shohin.models.files import reading
from shohin.models.huggingface.vocabulary import folder_vocabulary
from shohin.models.template import ChatTemplate
from shohin.models.tokenizer import Tokenizer

TEXT_TOKENS = 512

# What Qwen3's template makes of one message with thinking off. The transformer was trained on just this.
_TEMPLATE = (
    r"{{ '<|im_start|>user\n' + messages[0].content + '<|im_end|>\n' }}"
    r"{{ '<|im_start|>assistant\n<think>\n\n</think>\n\n' }}"
)
_PADDING = "<|endoftext|>"
_MARKERS = (_PADDING, "<|im_start|>", "<|im_end|>", "<think>", "</think>")


@dataclass(frozen=True)
class PromptTokens:
    ids: tuple[int, ...]  # padded to TEXT_TOKENS
    length: int  # without the padding
    truncated: bool


class PromptReader:
    def __init__(self, path: Path, vocab_size: int) -> None:
        """`path` is a tokenizer.json."""
        vocabulary = folder_vocabulary(path)
        with reading(path):
            tokenizer = Tokenizer(vocabulary, vocab_size)
            for marker in _MARKERS:
                if marker not in tokenizer.added_tokens:
                    raise ModelError(f"this is not Qwen3's tokenizer: it has no token {marker}")
        self._template = ChatTemplate({"default": _TEMPLATE}, tokenizer, {})
        self._padding = tokenizer.added_tokens[_PADDING].id
        self._most_characters = TEXT_TOKENS * max(map(len, tokenizer.token_bytes))

    def read(self, prompt: object) -> PromptTokens:
        if not isinstance(prompt, str):
            raise RequestError(f"the prompt must be text, not {type(prompt).__name__}", param="prompt")
        ids = self._template.encode([{"role": "user", "content": prompt[: self._most_characters]}])
        kept = ids[:TEXT_TOKENS]
        padding = [self._padding] * (TEXT_TOKENS - len(kept))
        return PromptTokens((*kept, *padding), len(kept), truncated=len(ids) > TEXT_TOKENS)
