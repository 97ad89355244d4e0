"""Writing the site, whole or not at all."""

import os
import shutil
from importlib.resources import files
from pathlib import Path

import msgspec

from shohin.api.web.manifest import write_model
from shohin.errors import ModelError, SettingsError, ShohinError
from shohin.kernels.backend import Progress
from shohin.kernels.wasm.machine import Machine, build_machine
from shohin.models import load_model
from shohin.models.checkpoint import Notify
from shohin.models.contents import read_contents
from shohin.models.sources import find_tokenizer
from shohin.runtime.settings import EngineSettings
from shohin.saving import partial_path

DEFAULT_CONTEXT = 4096

_API = Path(str(files("shohin.api")))
_OWN, _SERVER_PAGE = _API / "web/static", _API / "http/ui/static"
_BORROWED = "chat/*", "vendor/*", "icon.svg", "page.css", "panels.js"
_FOR_TOOLS = {
    "package.json": '{"private": true, "type": "module"}\n',  # or Node would not take .js for a module
    # Netlify and Cloudflare Pages read this. The headers allow shared memory, and so threads.
    "_headers": "/*\n"
    "  Cross-Origin-Opener-Policy: same-origin\n"
    "  Cross-Origin-Embedder-Policy: require-corp\n",
}


def export_site(settings: EngineSettings, folder: Path, progress: Progress, notify: Notify) -> Machine:
    _check_ready(folder)
    model = load_model(
        settings.model,
        tokenizer=settings.tokenizer,
        chat_template=settings.chat_template,
        quantize=settings.quantize,
        progress=progress,
        notify=notify,
    )
    if model.template is None:
        raise ModelError(f"{model.name} has no chat template; give it one with --chat-template")
    context = settings.context_length or min(model.context_length, DEFAULT_CONTEXT)
    if context > model.context_length:
        raise SettingsError(f"context_length: {context} is more than the model's {model.context_length}")
    machine = build_machine(model.network, context, progress)
    # A loaded model has let go of its tokenizer's source. Any notes on the files were given as it loaded.
    override = find_tokenizer(settings.tokenizer, progress, lambda note: None)
    vocabulary = read_contents(model.path, override, progress, lambda note: None).vocabulary

    with partial_path(folder.parent) as partial:
        try:
            partial.mkdir()
            manifest = write_model(partial / "pieces", model, model.template, vocabulary, machine, progress)
            manifest["files"] = _copy_page(partial)
            (partial / "model.json").write_bytes(msgspec.json.encode(manifest))
            _check_ready(folder)
            partial.rename(folder)
        except OSError as error:
            raise SettingsError(f"cannot write {folder}: {error.strerror or error}") from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return machine


def _check_ready(folder: Path) -> None:
    if os.path.lexists(folder):
        raise SettingsError(f"{folder} exists already; name a new folder")
    if not os.access(folder.parent, os.W_OK) or not folder.parent.is_dir():
        raise SettingsError(f"cannot write {folder}: {folder.parent} is not a folder that can be written in")
    if not (_OWN / "libraries/tokenizers.js").exists():
        raise ShohinError(
            "this copy of Shohin was built without npm, so it lacks the JavaScript that a site needs; "
            "install Node.js, and then reinstall Shohin with pip's --force-reinstall --no-cache-dir"
        )


def _copy_page(folder: Path) -> list[str]:
    """Give the files that a browser must keep in order to work offline."""
    sources = {path.relative_to(_OWN): path for path in _OWN.rglob("*.*")}
    sources |= {
        path.relative_to(_SERVER_PAGE): path for each in _BORROWED for path in _SERVER_PAGE.glob(each)
    }
    for name, path in sources.items():
        if name.suffix != ".ts" or name.name == "shohin.d.ts":
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
    for tool_file, text in _FOR_TOOLS.items():
        (folder / tool_file).write_text(text, encoding="utf-8", newline="\n")
    return sorted(name.as_posix() for name in sources if name.suffix not in (".ts", ".txt", ".html"))
