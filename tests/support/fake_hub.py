"""A folder of repositories that stands in for the Hugging Face hub."""

import shutil
from types import SimpleNamespace

import huggingface_hub


def install_hub(folder, monkeypatch):
    """Return the folder to put repositories in. The cache, which starts empty, is `folder / "cache"`."""
    root, cache = folder / "hub", folder / "cache"

    def model_info(repo, timeout):
        if not (root / repo).is_dir():
            raise FileNotFoundError(repo)
        names = [path.relative_to(root / repo) for path in (root / repo).rglob("*") if path.is_file()]
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name.as_posix()) for name in names])

    def download(repo, name, tqdm_class):
        home = cache / f"models--{repo.replace('/', '--')}"
        target = home / "snapshots/abc" / name
        for parent in (home / "refs", target.parent):
            parent.mkdir(parents=True, exist_ok=True)
        (home / "refs/main").write_text("abc")
        with tqdm_class(total=10) as bar:
            shutil.copy(root / repo / name, target)
            bar.update(10)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return root
