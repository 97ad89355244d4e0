"""The flags of llama-server and the words of Ollama. Each becomes ours, or names what to use in its place."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from typer.core import TyperCommand, TyperGroup

from shohin.api.cli.terminal import say

EPILOG = "The common flags of llama-server, such as -c, -t, -hf and -ngl, work too."


class Renamed(NamedTuple):
    flag: str
    defaults: tuple[str, ...] = ()  # their values that mean what leaving ours out does


def _each(table: Mapping[str, Any]) -> dict[str, Any]:
    return {flag: value for flags, value in table.items() for flag in flags.split()}


RENAMED: dict[str, Renamed] = _each(
    {
        "-hf -hfr --hf-repo": Renamed("--model"),
        "-c --ctx-size --num-ctx": Renamed("--context-length", ("0",)),
        "-t": Renamed("--threads", ("-1", "0")),
        "-n --predict --n-predict --num-predict": Renamed("--max-tokens", ("-1", "-2")),
        "-np --parallel": Renamed("--max-sequences", ("-1",)),
        "-ub --ubatch-size": Renamed("--step-tokens"),
        "-s": Renamed("--seed", ("-1",)),
        "--temp": Renamed("--temperature"),
        "--repeat-penalty": Renamed("--repetition-penalty"),
        "--reasoning-budget": Renamed("--thinking-budget", ("-1",)),
        "-r --reverse-prompt": Renamed("--stop"),
        "-sys --system-prompt": Renamed("--system"),
        "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf": Renamed("--draft"),
        "--draft-max --spec-draft-n-max": Renamed("--draft-tokens"),
        "--chat-template-file": Renamed("--chat-template"),
        "--grammar-file": Renamed("--grammar"),
        "-jf --json-schema-file": Renamed("--json-schema"),
    }
)
# These mean something else than our nearest flag does, so the choice is left to the user.
_ADVICE: dict[str, str] = _each(
    {
        "-ctk -ctv --cache-type-k --cache-type-v": "--kv-precision fp16, q8 or q4 sets both keys and values",
        "-b --batch-size": "--step-tokens sets how much of a prompt is read at once",
        "-tb --threads-batch": "--threads is for prompts and answers alike",
        "-hff --hf-file": "write the model as owner/repo:FILE",
        "-hft --hf-token": "set HF_TOKEN",
        "--offline": "set HF_HUB_OFFLINE=1",
        "-dev --device": "--backend chooses the device",
        "-mg --main-gpu -sm --split-mode -ts --tensor-split": "CUDA_VISIBLE_DEVICES chooses the one GPU",
        "-a --alias": "a [models.NAME] table in the --config file names a model",
        "--models-dir --models-preset": "--extra-model serves another model",
        "--embedding --embeddings --rerank --reranking": "a model's files tell its task, or --pooling does",
        "--api-key-file": "set SHOHIN_API_KEY, or api_key in the --config file",
        "-cram --cache-ram": "--kv-memory sizes the cache",
        "--slot-save-path": "--kv-disk keeps the cache in a folder",
        "--no-cache-prompt": "--no-prefix-cache turns the cache off",
        "-v --verbose -lv --verbosity": "`serve` has --log-level, and `run` and `chat` have --verbose",
        "-rea --reasoning --think": "`run`, `chat` and each request take a reasoning effort, such as none",
        "-j --format": "--json-object and --json-schema FILE ask for JSON",
        "--nowordwrap": "--no-markdown shows an answer as it was written",
        "--hidethinking": "thinking goes to stderr, so add 2>/dev/null",
        "-mm": "it is spelt --mmproj",
        "--no-mmproj --image-max-tokens": "--picture-tokens limits a picture, and 0 turns vision off",
        "--mlock --no-mmap -mu --model-url --lora": "there is nothing like it",
    }
)
_ALWAYS_ON = {"--jinja", "-cb", "--cont-batching", "--metrics", "--cache-prompt", "--webui", "--ui"}
_FLASH_ATTENTION = {"-fa", "--flash-attn"}
_GPU_LAYERS = {"-ngl", "--gpu-layers", "--n-gpu-layers"}

_RENAMED_COMMANDS = {"ls": "list", "show": "info", "start": "serve"}
_COMMAND_ADVICE: dict[str, str] = _each(
    {
        "ps stop": "`run` and `chat` leave nothing running, and a server has Ollama's routes for this",
        "create cp": "a GGUF file runs where it lies, and a --config file holds its settings",
    }
)


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        match args:
            case ["help", *command]:
                args = [*command, "--help"]
            case [name, *_] if name in _COMMAND_ADVICE and not ctx.resilient_parsing:
                ctx.fail(f"No such command {name!r} ({_COMMAND_ADVICE[name]})")
        return super().parse_args(ctx, [*(_RENAMED_COMMANDS.get(name, name) for name in args[:1]), *args[1:]])


class ModelCommand(TyperCommand):
    """Other programs' flags are respelt before parsing, or `-mm` would be read as `-m m`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # as it is for the shell's completion
            args = list(self._respelt(ctx, deque(args)))
        return super().parse_args(ctx, args)

    def _respelt(self, ctx: Any, words: deque[str]) -> Iterator[str]:
        takes_value = {
            flag: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for flag in (*parameter.opts, *parameter.secondary_opts)
            if flag.startswith("-")
        }

        def value_of(word: str) -> str:
            flag, is_attached, attached = word.partition("=")
            if not (is_attached or words):
                ctx.fail(f"Option {flag!r} requires an argument.")
            return attached if is_attached else words.popleft()

        while words and words[0] != "--":
            word = words.popleft()
            flag = word.partition("=")[0]
            if flag in takes_value:
                yield from (flag, value_of(word)) if takes_value[flag] else (word,)
            elif flag in RENAMED and RENAMED[flag].flag in takes_value:
                if (value := value_of(word)) not in RENAMED[flag].defaults:
                    yield from (RENAMED[flag].flag, value)
            elif flag in _GPU_LAYERS:
                if value_of(word) == "0":
                    yield from ("--backend", "cpu")
                else:
                    say(f"{flag} is not needed: the whole model goes on a GPU if it can, as --backend says.")
            elif flag in _ALWAYS_ON | _FLASH_ATTENTION:
                if flag in _FLASH_ATTENTION and words and words[0] in ("on", "off", "auto", "1", "0"):
                    words.popleft()
                say(f"{flag} is not needed: that is always on.")
            elif flag in _ADVICE:
                ctx.fail(f"No such option: {flag} ({_ADVICE[flag]})")
            elif flag in RENAMED:
                ctx.fail(f"No such option: {flag} (it means {RENAMED[flag].flag}, which this command lacks)")
            elif flag[:1] == "-" and flag[1:].isalpha() and not takes_value.get(flag[:2]):
                ctx.fail(f"No such option: {flag}")  # the parser would name only its first letter
            else:
                yield word
        yield from words
