"""Time an exported site and wllama in Chromium, and Shohin's own AVX2 kernels, on one file, taking turns.

    npm install @wllama/wllama
    python benchmarks/versus_wllama.py node_modules/@wllama/wllama model.gguf

Each figure is the median over the rounds, and each ratio the median of the rounds' own ratios.
"""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Queue
from statistics import median

import psutil
from playwright.sync_api import Page, sync_playwright
from servers import serving, shohin_command
from versus_llama_cpp import decode, prefill

CONTEXT = 512
OFFLINE = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]

# Each defines `time(text, tokens)`, which gives the prompt's tokens a second and the answer's.
OURS = """async ({ threads }) => {
    const model = await (await import("./site/shohin.js")).load({ threads });
    window.time = async (content, max_tokens) => {
        for await (const { end } of model.chat([{ role: "user", content }], { temperature: 0, max_tokens })) {
            if (!end) continue;
            const read = end.promptTokens - end.cachedTokens;
            return [read / end.promptSeconds, (end.completionTokens - 1) / end.answerSeconds];
        }
    };
    return model.threads;
}"""
WLLAMA = """async ({ threads, context }) => {
    const { Wllama } = await import("./wllama/esm/index.js");
    const model = new Wllama({ default: "./wllama/esm/wasm/wllama.wasm" });
    model.setCompat(null);
    const file = await (await fetch("model.gguf")).blob();
    await model.loadModel([file], { n_threads: threads, n_ctx: context, n_gpu_layers: 0, n_parallel: 1 });
    window.time = async (prompt, max_tokens) => {
        const { timings } = await model.createCompletion({ prompt, max_tokens, temperature: 0 });
        return [timings.prompt_per_second, timings.predicted_per_second];
    };
    return model.getNumThreads();
}"""

WEIGHING = """<script type="module">
    await new Promise((settled) => setTimeout(settled, 2000));
    await fetch("weigh", { method: "POST" });
    const model = await (await import("./site/shohin.js")).load({ threads: THREADS });
    for await (const _ of model.chat([{ role: "user", content: "Hello" }], { max_tokens: 16 }));
    await fetch("weigh", { method: "POST" });
</script>"""
weighings: Queue[int] = Queue()


class Isolating(SimpleHTTPRequestHandler):
    def do_POST(self) -> None:
        """Note what the tabs' processes hold that no other process shares."""
        tabs = [each for each in psutil.Process().children(True) if "--type=renderer" in str(each.cmdline())]
        weighings.put(sum(each.memory_full_info().uss for each in tabs))
        self.send_response(204)
        self.end_headers()

    def end_headers(self) -> None:
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def log_message(self, *_: object) -> None:
        pass


def speeds(page: Page, words: int, tokens: int) -> tuple[float, float]:
    """Of prefill and of decode. The texts are fresh, so that no cache helps."""
    run = partial(page.evaluate, "([text, tokens]) => time(text, tokens)")
    long, short = (" ".join(random.choices("abcdefghijklmnopqrstuvwxyz", k=count)) for count in (words, 2))
    return run([long, 1])[0], run([short, tokens])[1]


def memory_of_site(url: str, profile: Path) -> int:
    """Without Playwright, for which Chromium would keep a copy of each download."""
    command = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={profile}", *OFFLINE, url]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as browser:
        try:
            empty, loaded = weighings.get(timeout=60), weighings.get(timeout=600)
        finally:
            browser.terminate()
    return loaded - empty


def compare(url: str, arguments: argparse.Namespace) -> None:
    command = ["env", "SHOHIN_CPU_ISA=avx2", *shohin_command(arguments.model, arguments.threads)]
    with serving(command) as native, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        pages = [browser.new_page(), browser.new_page()]
        for page, script in zip(pages, (OURS, WLLAMA), strict=True):
            page.goto(url)
            threads = page.evaluate(script, {"threads": arguments.threads, "context": CONTEXT})
            if threads != arguments.threads:
                sys.exit(f"a page runs on {threads} threads")
            speeds(page, 1, 2)
        rounds = []
        for seed in range(arguments.rounds):
            in_pages = [speeds(page, arguments.words, arguments.tokens) for page in pages]
            rounds.append([*in_pages, (prefill(native, seed, arguments.words), decode(native, seed))])
        browser.close()
    for column, work in enumerate(("prefill", "decode")):
        for side, name in enumerate(("Shohin", "wllama", "native AVX2")):
            speed = median(each[side][column] for each in rounds)
            ratio = median(each[0][column] / each[side][column] for each in rounds)
            print(
                f"{work:8}{name:12}{speed:7.1f} tokens/s" + f"; the site has {ratio:.2f}x that" * bool(side)
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("wllama", type=Path, help="its package's folder")
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--words", type=int, default=32, help="in a prompt; each is about a token")
    parser.add_argument("--tokens", type=int, default=9, help="in an answer")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "wllama").symlink_to(arguments.wllama.resolve())
        (folder / "model.gguf").symlink_to(arguments.model.resolve())
        export = "export", arguments.model, "--web", folder / "site", "--context-length", str(CONTEXT)
        subprocess.run([sys.executable, "-m", "shohin", *export], check=True)
        (folder / "weigh.html").write_text(WEIGHING.replace("THREADS", str(arguments.threads)))
        with ThreadingHTTPServer(("127.0.0.1", 0), partial(Isolating, directory=scratch)) as host:
            threading.Thread(target=host.serve_forever, daemon=True).start()
            url = f"http://127.0.0.1:{host.server_port}/"
            used = memory_of_site(f"{url}weigh.html", folder / "profile")
            print(f"memory  {used / 1e6:.0f} MB, {used / arguments.model.stat().st_size:.2f}x the file")
            compare(url, arguments)


if __name__ == "__main__":
    main()
