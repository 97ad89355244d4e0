"""`shohin image`, and `shohin repl` from a pipe, run in this process."""

import io
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

from shohin import ImageSession
from shohin.api.cli import main, studio
from shohin.api.cli.destination import Destination
from shohin.api.cli.repl import COMMANDS
from shohin.api.cli.repl_input import CommandCompleter
from shohin.image.pipeline import Pipeline
from shohin.kernels.backend import no_progress
from tests.support.renders import FLAGS, OPTIONS, PROMPT, pixels_of

pytestmark = pytest.mark.image


@pytest.fixture
def run(pack, monkeypatch, capsys, tmp_path):
    """Gives the status, the printed paths and stderr. A later flag outranks one of the usual ones."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def run(command, *flags, stdin=b"", model=("-m", str(pack))):
        monkeypatch.setattr(sys, "argv", ["shohin", command, *model, "--backend=reference", *FLAGS, *flags])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return ended.value.code, [Path(line) for line in out.splitlines()], err

    return run


@pytest.fixture
def loads(monkeypatch):
    """The settings of each pipeline that is loaded."""
    seen, load = [], Pipeline.__init__

    def watched(self, settings, device, **rest):
        seen.append(settings)
        load(self, settings, device, **rest)

    monkeypatch.setattr(Pipeline, "__init__", watched)
    return seen


def facts_of(path):
    with Image.open(path) as image:
        return image.text


def test_one_picture_with_its_metadata(run, expected, loads):
    status, [path], said = run("image", "-p", "-", stdin=f"\ufeff{PROMPT}\r\n".encode())
    assert (status, path, pixels_of(path.read_bytes())) == (0, Path("a-red-fox-7.png"), expected)
    assert facts_of(path).items() >= {"prompt": PROMPT, **{k: str(v) for k, v in OPTIONS.items()}}.items()
    assert "48x32, 1 step, seed 7: " in said and not loads[0].resident


@pytest.mark.parametrize("flag", ["--overwrite", "--force"])
def test_a_file_is_replaced_only_when_asked(run, expected, flag):
    path = Path("cat.png")
    path.write_bytes(b"old")
    status, _, said = run("image", "-p", PROMPT, "--out", "cat.png")
    assert (status, path.read_bytes()) == (1, b"old") and "--overwrite" in said
    assert run("image", "-p", PROMPT, "--out", "cat.png", flag)[:2] == (0, [path])
    assert pixels_of(path.read_bytes()) == expected


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--out", "missing/cat.png"], "cannot write missing/cat.png"),
        (["--width", "500"], "nearest is 496"),
        (["--steps", "many"], "--steps: "),
        (["--inline", "sixel"], "choose from"),
        (["-p", " "], "prompt: "),
    ],
)
def test_bad_input_is_one_line_before_anything_loads(run, loads, flags, complaint):
    status, _, said = run("image", "-p", PROMPT, *flags)
    [line] = said.splitlines()
    assert status == 1 and complaint in line and not loads and not list(Path().iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot remove the working folder")
def test_an_unwritable_working_folder_suggests_out(run, loads, tmp_path):
    tmp_path.rmdir()
    status, _, said = run("image", "-p", PROMPT)
    assert status == 1 and "working folder, so give --out" in said and not loads


def test_a_missing_part_is_named_from_the_first_source_that_has_it(run, pack, monkeypatch):
    Path("shohin.toml").write_text(
        f"model = 'chat.gguf'\nimage_model = '{pack}'\nvae = './in-file'\nsteps = 2"
    )
    monkeypatch.setenv("SHOHIN_MODEL", "chat.gguf")

    def complaint(*flags):
        return run("image", "-p", PROMPT, "--config", "shohin.toml", *flags, model=())[2].splitlines()[-1]

    assert "in-file" in complaint()
    monkeypatch.setenv("SHOHIN_VAE", "./in-variable")
    assert "in-variable" in complaint()
    assert "in-flag" in complaint("--vae", "./in-flag")


def test_a_picture_that_cannot_be_saved_is_not_lost(run, expected, monkeypatch, tmp_path):
    render = Pipeline.render
    monkeypatch.setattr(Pipeline, "render", lambda *given: Path("gone").rmdir() or render(*given))
    monkeypatch.setattr(tempfile, "gettempdir", lambda: str(tmp_path))
    status, _, said = run("image", "-p", PROMPT, "--out", "gone/")
    [rescued] = tmp_path.glob("shohin-*/a-red-fox-7.png")
    assert sys.platform == "win32" or not rescued.parent.stat().st_mode & 0o077
    assert status == 1 and str(rescued) in said and pixels_of(rescued.read_bytes()) == expected


def ctrl_c_before(monkeypatch, kind, name):
    method = getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda *given: signal.raise_signal(signal.SIGINT) or method(*given))


def test_a_late_ctrl_c_does_not_cost_the_picture(run, expected, monkeypatch):
    ctrl_c_before(monkeypatch, Destination, "save")
    _, [path], _ = run("repl", stdin=PROMPT.encode())
    assert pixels_of(path.read_bytes()) == expected
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_leaves_no_bar_running(run, monkeypatch):
    ended = []

    @contextmanager
    def bars(_):
        try:
            yield no_progress
        except KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
            ended.append(True)
            raise

    monkeypatch.setattr(studio, "show_progress", bars)
    ctrl_c_before(monkeypatch, ImageSession, "_rendering")
    status, paths, said = run("repl", stdin=b"a\nb")
    assert (status, paths, said.count("Cancelled."), ended) == (1, [], 2, [True, True])


def test_the_repl_loads_once_and_keeps_every_picture(run, expected, loads):
    lines = (
        f"\ufeff{PROMPT}\r\n\r\n:out 'my fox.png'\r\n{PROMPT}\r\n:SEED 8\r\n{PROMPT}\r\n:quit\r\nunseen\r\n"
    )
    status, paths, _ = run("repl", stdin=lines.encode())
    assert (status, list(map(str, paths))) == (0, ["a-red-fox-7.png", "my fox.png", "my fox-2.png"])
    assert [pixels_of(path.read_bytes()) == expected for path in paths] == [True, True, False]
    assert [settings.resident for settings in loads] == [True]


def test_commands_set_the_options(run):
    answers = {
        ":fast": "384x384, 2 steps, seed 7",
        ":hq": "512x512, 8 steps, seed 7",
        ":size 64 X 32": "64x32, 8 steps, seed 7",
        ":size 16": "16x16, 8 steps, seed 7",
        ":seed random": "16x16, 8 steps, random seed",
        ":steps 1": "16x16, 1 step, random seed",
        ":steps": "16x16, 1 step, random seed",
    }
    _, [path], said = run("repl", stdin="\n".join([*answers, ":help", "::) " + "fox " * 600]).encode())
    assert [line for line in said.splitlines() if line in answers.values()][:-1] == list(answers.values())
    assert all(f"  :{name} " in said for name in COMMANDS) and "it is cut" in said
    facts = facts_of(path)
    assert facts["prompt"].startswith(":) fox") and f"16x16, 1 step, seed {facts['seed']}: " in said


def test_mistakes_change_nothing_and_never_end_the_repl(run, expected):
    mistakes = {
        b":stpes 4": "did you mean :steps?",
        b":": ":help lists them",
        b":\x1b[2J": "no command :\\x1b[2j",
        b":steps four": ":steps N",
        b":steps 0": ">= 1",
        b":seed -1": ":seed N|random",
        b":seed " + b"9" * 20: "seed: ",
        b":seed " + b"9" * 5000: ":seed N|random",
        b":size 64x500": "nearest is 496",
        b":size big": ":size WxH",
        b":fast car": "takes nothing",
        b":out missing/cat.png": "cannot write",
        b":out ~no-such-user/cat.png": "cannot write",
        b":open": "no picture yet",
        b":open sesame": ":open on|off",
        b"caf\xe9": "not UTF-8",
    }
    status, [path], said = run("repl", stdin=b"\n".join([*mistakes, PROMPT.encode()]))
    errors = [line for line in said.splitlines() if line.startswith("error: ")]
    assert all(complaint in line for complaint, line in zip(mistakes.values(), errors, strict=True))
    assert (status, pixels_of(path.read_bytes())) == (1, expected)
    assert said.endswith(f"shohin: error: {len(mistakes)} of the lines failed\n")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows starts no program of ours")
def test_open_hands_pictures_to_the_viewer(run, monkeypatch):
    opened = []

    def no_viewer(command, **_):
        opened.append(command[1].name)
        raise FileNotFoundError(2, "No such file or directory", command[0])

    monkeypatch.setattr(studio.subprocess, "Popen", no_viewer)
    status, _, said = run("repl", stdin=b":open on\na\n:open off\na\na\n:open")
    assert (status, opened, said.count("cannot open a viewer")) == (0, ["a-7.png", "a-7-3.png"], 2)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [(":s", ["steps", "seed", "size"]), (":open o", ["on", "off"]), (":out pi", ["ctures"]), ("a s", [])],
)
def test_completion(tmp_path, monkeypatch, typed, offered):
    monkeypatch.chdir(tmp_path)
    Path("pictures").mkdir()
    completions = CommandCompleter().get_completions(Document(typed), CompleteEvent())
    assert [completion.text for completion in completions] == offered


def test_help_imports_no_image_code():
    command = [sys.executable, "-X", "importtime", "-m", "shohin", "repl", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--dit" in done.stdout and not imported & {"PIL", "numpy", "anyio", "shohin.api.images"}
