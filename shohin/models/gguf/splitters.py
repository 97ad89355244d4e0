"""How each family of byte-level tokenizers cuts text into words. GGUF records only the family's name."""

from typing import NamedTuple


class Splitter(NamedTuple):
    patterns: tuple[str, ...]  # each cuts further the pieces that the one before it left
    composes: bool = False  # normalises to NFC
    keeps_whole_words: bool = False  # a word that is in the vocabulary skips the merges
    wants_bos: bool = False


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(letter: str, digits: str) -> str:
    """Spelt exactly as in the families' own tokenizer.json, by which a converted model is recognised."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letter}+|{digits}"
        rf"| ?[^\s{letter.strip('[]')}\p{{N}}]+[\r\n]*|{_SPACES}"
    )


def _one_of(code_points: str) -> str:
    """A character class, from hexadecimal code points and ranges of them."""
    spans = ("-".join(rf"\x{{{end}}}" for end in span.split("-")) for span in code_points.split())
    return f"[{''.join(spans)}]"


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

# As in llama.cpp, only ASCII letters have a case here, and the others count as both.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_TEKKEN_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)

_DEEPSEEK_LETTER = _one_of(  # those that had a case when its tokenizer was made
    "41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 388-38A 38C "
    "38E-3A1 3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA 1CBD-1CBF 1D00-1D2B "
    "1D6B-1D77 1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59 1F5B 1F5D 1F5F-1F7D "
    "1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB 1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 "
    "2107 210A-2113 2115 2119-211D 2124 2126 2128 212A-212D 212F-2134 2139 213C-213F 2145-2149 214E 2183 "
    "2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 A640-A66D A680-A69B A722-A76F A771-A787 A78B-A78E "
    "AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A FF41-FF5A 10400-1044F 104B0-104D3 104D8-104FB 10C80-10CB2 "
    "10CC0-10CF2 118A0-118DF 1E900-1E943"
)
_DEEPSEEK_MARK = _one_of("21-2F 3A-7E 2018-201F 3001 3002 FF01-FF0F FF1A-FF5E")
_DEEPSEEK_ASIAN = rf"[{_one_of('800-9FA5 AC00-D7FF')}&&\S]+"
# The look-behind changes no match. Without it, a long run of spaces would take quadratic time.
_LAST_SPACES = r"(?<!\s)\s+\z"
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    _one_of("3040-30FF 4E00-9FA5") + "+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_QWEN2 = Splitter((_words(r"\p{L}", r"\p{N}"),), composes=True)
_LLAMA3 = Splitter((_words(r"\p{L}", r"\p{N}{1,3}"),), keeps_whole_words=True, wants_bos=True)
SPLITTERS = {  # of several names for one splitter, a converted model gets the first
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3"), _LLAMA3),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Splitter((r"\p{N}", GPT2_WORDS))),
    **dict.fromkeys(("gpt-2", "olmo", "roberta-bpe"), Splitter((GPT2_WORDS,))),
    **dict.fromkeys(
        ("tekken", "pixtral"), Splitter((_TEKKEN_WORDS,), keeps_whole_words=True, wants_bos=True)
    ),
    "qwen35": Splitter((_words(r"[\p{L}\p{M}]", r"\p{N}"),), composes=True),
    "deepseek-llm": Splitter(
        (
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTER}+",
            rf"\s?{_DEEPSEEK_MARK}+",
            _LAST_SPACES,
            _DEEPSEEK_ASIAN,
            r"\p{N}+",
        )
    ),
    "deepseek-coder": Splitter((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, r"\p{N}")),
    "deepseek-v3": Splitter(_DEEPSEEK_V3),
    "default": Splitter((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9]{3}")),
}
