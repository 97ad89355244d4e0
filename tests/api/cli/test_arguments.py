"""What the hands of a newcomer type: models and prompts with no flag, and other programs' flags."""

from importlib.metadata import version

import pytest
from msgspec.structs import asdict

import shohin as package
from shohin.runtime.kv_policy import KvCacheLevel, policy_for
from shohin.runtime.settings import EngineSettings


@pytest.fixture
def understood(shohin, monkeypatch, tmp_path):
    """What `run` makes of its arguments. No model is opened."""
    found = {}

    def record(manner, settings, options, prompt, pictures, *, raw):
        found.update(asdict(manner) | asdict(settings) | asdict(options) | {"prompt": prompt})

    monkeypatch.setattr("shohin.api.cli.run._answer", record)
    monkeypatch.setattr("shohin.models.stores.ollama.find", lambda name: name == "mistral")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my model").mkdir()

    def understood(*arguments):
        found.clear()
        status, _, err = shohin("run", *arguments)
        assert status == 0, err
        return dict(found)

    return understood


@pytest.mark.parametrize(
    ("arguments", "model", "prompt"),
    [
        (["Why is a/b 0.5?"], None, "Why is a/b 0.5?"),
        (["hello"], None, "hello"),
        (["Hello."], None, "Hello."),
        (["你好"], None, "你好"),
        (["-"], None, "-"),
        *((["-p", text], None, text) for text in ("*", "~", "Is $PATH like %PATH%?")),
        (["bonsai:8b", "Why?"], "bonsai:8b", "Why?"),
        (["mistral", "why", "not"], "mistral", "why not"),
        (["my model", "Why?"], "my model", "Why?"),
        *(([name], name, None) for name in ("a/b", "llama3", "bonsai", "no such.GGUF", "mistral")),
        (["tiny", "-p", "Why?"], "tiny", "Why?"),
        (["-m", "a", "b/c"], "a", "b/c"),
        (["-hf", "a/b:Q8_0", "b/c"], "a/b:Q8_0", "b/c"),
        (["-p", "-c"], None, "-c"),
        (["a/b", "--", "-ngl", "means?"], "a/b", "-ngl means?"),
    ],
    ids=str,
)
def test_run_tells_a_model_from_a_prompt(understood, arguments, model, prompt):
    found = understood(*arguments)
    assert (found["model"], found["prompt"]) == (model, prompt)


@pytest.mark.parametrize("command", ["chat", "serve", "info", "bench"])
def test_a_model_needs_no_flag_and_is_given_once(shohin, command):
    status, _, err = shohin(command, "a.gguf", "-m", "b.gguf")
    assert status == 1 and "more than once" in err


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-c 512 -t 3 -n 7 -s 1", "--context-length 512 --threads 3 --max-tokens 7 --seed 1"),
        ("--ctx-size=512 --temp 0.5 -md d", "--context-length 512 --temperature 0.5 --draft d"),
        ("-c 0 -t -1 -n -1 -s -1 --jinja -fa on -fa", ""),
        ("-ngl 0", "--backend cpu"),
        ("--backend cuda -ngl 99", "--backend cuda"),
    ],
)
def test_llama_servers_flags_work(understood, theirs, ours):
    assert understood("Why?", *theirs.split()) == understood("Why?", *ours.split())


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        ("serve -ctk q8_0", 2, "--kv-precision"),
        ("serve -mm a.gguf", 2, "No such option: -mm"),
        ("serve -hfv a/b", 2, "No such option: -hfv"),
        ("serve -c", 2, "'-c' requires an argument"),
        ("run -np 4", 2, "--max-sequences, which this command lacks"),
        ("run why is that", 1, "put that in quotes"),
        ("run a/b", 1, "there is no prompt"),
        ("ps", 2, "leave nothing running"),
        ("run a/b Why? -p How?", 2, "there is a prompt"),
        ("run --raw --system a -p b", 1, "--system needs the chat template"),
    ],
)
def test_what_cannot_work_says_what_would(shohin, arguments, status, complaint):
    ended, _, err = shohin(*arguments.split())
    assert ended == status and complaint in err


@pytest.mark.parametrize(
    ("theirs", "ours"), [("ls -h", "list -h"), ("show -h", "info -h"), ("help", "-h"), ("help ls", "list -h")]
)
def test_ollamas_commands_work(shohin, theirs, ours):
    assert shohin(*theirs.split()) == (0, *shohin(*ours.split())[1:])


def test_a_system_message_in_the_config_file_spares_raw_runs(understood, tmp_path):
    (tmp_path / "own.toml").write_text('system = "Be brief."')
    assert understood("--config", "own.toml", "Why?")["system"] == "Be brief."
    assert understood("--config", "own.toml", "Why?", "--system", "No.")["system"] == "No."
    assert understood("--config", "own.toml", "Why?", "--raw")["prompt"] == "Why?"


@pytest.mark.parametrize("spelling", ["fp16", "f16"])
def test_full_precision_has_both_spellings(spelling):
    policy = policy_for(EngineSettings.parse({"kv_precision": spelling}).kv_precision)
    assert policy.observe(1.0) is KvCacheLevel.FP16


def test_the_version(shohin):
    assert package.__version__ == version("shohin")
    assert shohin("--version")[:2] == (0, f"shohin {version('shohin')}\n")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ch", ["chat"]), ("run -ngl 9 --cont", ["--context-length"]), ("serve --kv-precision q", ["q4", "q8"])],
)
def test_completion(shohin, monkeypatch, typed, offered):
    monkeypatch.setenv("_SHOHIN_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"shohin {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    _, out, err = shohin()
    assert (out.split(), err) == (offered, "")
