"""Puts Hugging Face's JavaScript libraries, which `shohin export` copies into a site, in the wheel."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PINS = "shohin/api/http/ui/package.json"
_FOLDER = "shohin/api/web/static/libraries"
_SCRIPTS = {"jinja": "dist/index.js", "tokenizers": "dist/tokenizers.min.mjs"}


class Libraries(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, list[str]]) -> None:
        build_data["artifacts"].append(f"/{_FOLDER}")  # git ignores them
        try:
            self._install(Path(self.root))
        except (OSError, subprocess.SubprocessError) as error:  # everything else works without them
            self.app.display_warning(
                f"`shohin export` will not work in this build, since npm failed: {error}"
            )

    def _install(self, root: Path) -> None:
        pins = json.loads((root / _PINS).read_bytes())["dependencies"]
        packages = [f"@huggingface/{name}@{pins[f'@huggingface/{name}']}" for name in _SCRIPTS]
        options = "--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline", "--fetch-retries=0"
        with tempfile.TemporaryDirectory() as scratch:
            npm = shutil.which("npm") or "npm"  # on Windows it is npm.cmd
            subprocess.run(
                [npm, "install", "--prefix", scratch, *options, *packages], check=True, timeout=120
            )
            for name, script in _SCRIPTS.items():
                package = Path(scratch, "node_modules/@huggingface", name)
                shutil.copyfile(package / "LICENSE", root / _FOLDER / f"{name}.LICENSE.txt")
                shutil.copyfile(package / script, root / _FOLDER / f"{name}.js")
