"""Flags, variables and the config file."""

import subprocess
import sys
from typing import Annotated

import msgspec
import pytest
import typer

from shohin.api.cli.flags import Omit, with_settings_flags
from shohin.api.http.settings import ServerSettings
from shohin.errors import SettingsError
from shohin.runtime.options import GenerationOptions
from shohin.runtime.settings import EngineSettings


def settings_from(*arguments):
    found = {}

    def command(
        engine: EngineSettings,
        server: ServerSettings,
        options: Annotated[GenerationOptions, Omit({"max_tokens"})],
    ):
        for group in (options, server, engine):
            found.update(msgspec.structs.asdict(group))

    app = typer.Typer()
    app.command()(with_settings_flags(command))
    typer.main.get_command(app).main(list(map(str, arguments)), standalone_mode=False)
    return found


def test_flags_outrank_variables_which_outrank_the_file(tmp_path, monkeypatch):
    config = tmp_path / "shohin.toml"
    config.write_text("port = 1\nthreads = 1\ntop_k = 1\nseed = 1\nprefix_cache = true\n")
    for name, value in {"PORT": "2", "THREADS": "2", "SEED": "", "CONFIG": str(config)}.items():
        monkeypatch.setenv(f"SHOHIN_{name}", value)
    found = settings_from("--port", 0, "--no-prefix-cache")
    expected = {"port": 0, "threads": 2, "top_k": 1, "seed": 1, "prefix_cache": False, "host": "127.0.0.1"}
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    config = tmp_path / "shohin.toml"
    config.write_bytes(
        'Model = "é.gguf"\r\nlog-format = "JSON"\r\nlogit_bias = {7 = -1}\r\n'.encode(encoding)
    )
    found = settings_from("--config", config)
    assert (found["model"], found["log_format"], found["logit_bias"]) == ("é.gguf", "json", {7: -1})


def test_every_kind_of_value_as_a_flag_and_as_a_variable(monkeypatch):
    flags = ["--stop", "a,b", "--stop", "[c", "--logit-bias", '{"7": 2}', "--top-p", ".5", "--ignore-eos"]
    from_flags = settings_from(*flags, "--loop", "Trio", "--seed", "-3", "--api-key", "null")
    variables = {"STOP": '["a,b", "[c"]', "LOGIT_BIAS": '{"7": 2}', "TOP_P": "0.5", "IGNORE_EOS": "Yes"}
    for name, value in {**variables, "LOOP": "trio", "SEED": "-3", "API_KEY": "null"}.items():
        monkeypatch.setenv(f"SHOHIN_{name}", value)
    assert settings_from() == from_flags
    assert (from_flags["stop"], from_flags["seed"], from_flags["api_key"]) == (("a,b", "[c"), -3, "null")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (b"prot = 1", "unknown key 'prot'; did you mean 'port'"),
        (b"[server]\nport = 1", "under no .heading"),
        (b"port = 1\nPORT = 2", "set twice"),
        (b"port = 70000", "port in the config file: expected int <= 65535"),
        (b"port = ", "not valid TOML"),
        (b"model = '\xe9'", "not UTF-8"),
        ("port = 1".encode("utf-16"), "not UTF-8 text .invalid start byte at byte 0.; save it as UTF-8"),
        (None, "cannot read"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, complaint):
    config = tmp_path / "shohin.toml"
    if text:
        config.write_bytes(text)
    with pytest.raises(SettingsError, match=complaint):
        settings_from("--config", config)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("threads", "0"),
        ("port", "http"),
        ("loop", "curio"),
        ("temperature", "nan"),
        ("logit-bias", "{"),
        ("api-key", "two words"),
        ("cors-origins", "app.example"),
    ],
)
def test_a_bad_value_names_its_source(monkeypatch, name, value):
    with pytest.raises(SettingsError, match=f"^--{name}: "):
        settings_from(f"--{name}", value)
    variable = f"SHOHIN_{name.upper().replace('-', '_')}"
    monkeypatch.setenv(variable, value)
    with pytest.raises(SettingsError, match=f"^{variable}: "):
        settings_from()


def test_a_second_model_is_not_dropped():
    assert settings_from("-m", "a", "--model", "a")["model"] == "a"
    with pytest.raises(SettingsError, match="more than once; `serve` takes more as --extra-model"):
        settings_from("-m", "a", "--model", "b")


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "shohin", "serve", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--context-length" in done.stdout and "typer" in imported
    assert not imported & {"numpy", "numba", "quart", "tokenizers", "huggingface_hub", "prompt_toolkit"}


IMPORTS_FOR_HELP = """
import atexit, sys
before = set(sys.modules)
atexit.register(lambda: print(*set(sys.modules) - before, file=sys.stderr))
from shohin.api.cli import main
main()
"""


def test_the_list_of_commands_needs_only_typer_and_msgspec():
    arguments = [sys.executable, "-c", IMPORTS_FOR_HELP, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {name.partition(".")[0] for name in done.stderr.split()}
    typers_own = {"typer", "annotated_doc", "click", "colorama", "shellingham", "typing_extensions"}
    assert done.stdout.startswith("Usage: shohin") and not imported & {"asyncio", "ssl", "multiprocessing"}
    assert imported - sys.stdlib_module_names - typers_own == {"shohin", "msgspec"}


def test_a_config_file_may_hold_any_commands_settings(tmp_path):
    config = tmp_path / "shohin.toml"
    config.write_text('replicas = 2\ninline = "off"\nsteps = 2\nport = 1\n')
    assert settings_from("--config", config)["port"] == 1
