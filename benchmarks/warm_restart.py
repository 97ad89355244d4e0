"""How much of a prompt outlives `kill -9` with --kv-disk, and how much sooner its first token comes.

    python benchmarks/warm_restart.py MODEL --tokens 2000

Each server is killed. The second finds the files in the system's own cache, as after a crash. The third
must read the disk, as after a reboot, and the fourth does so while another request streams.
"""

import argparse
import http.client
import json
import os
import random
import signal
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from servers import Server, serving, shohin_command

SECONDS_TO_WRITE = 2


class Answer(NamedTuple):
    sent: float
    arrivals: list[float]
    logprobs: list[object]  # with their tokens; random weights may say the same whatever they have read
    cached: int

    @property
    def wait(self) -> float:
        return self.arrivals[0] - self.sent


def random_prompt(server: Server, tokens: int) -> list[int]:
    """From the model's own ids, but for the first few and the last of many, which are often special."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("GET", "/tokenizer_info")
    end = min(json.load(connection.getresponse())["vocab_size"], 30_000)
    connection.close()
    return random.Random(0).choices(range(end // 30, end), k=tokens)


def ask(server: Server, prompt: list[int], tokens: int = 8) -> Answer:
    body = {"prompt": prompt, "max_tokens": tokens, "seed": 1, "logprobs": 1, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    connection, sent = http.client.HTTPConnection("127.0.0.1", server.port), time.perf_counter()
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    if (reply := connection.getresponse()).status != 200:
        raise SystemExit(f"the server refused the prompt: {json.load(reply)['error']['message']}")
    lines = (line for line in reply if line.startswith(b"data: {"))
    *events, (_, last) = [(time.perf_counter(), json.loads(line.removeprefix(b"data:"))) for line in lines]
    connection.close()
    logprobs = [event["choices"][0]["logprobs"] for _, event in events]
    cached = last["usage"]["prompt_tokens_details"]["cached_tokens"]
    return Answer(sent, [arrival for arrival, _ in events], logprobs, cached)


@contextmanager
def until_killed(command: list[str]) -> Iterator[Server]:
    with serving(command) as server:
        server.complete([1, 2], 2)
        yield server
        os.kill(server.pid, signal.SIGKILL)


def forget(folder: Path) -> None:
    for path in folder.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report(label: str, warm: Answer, cold: Answer, tokens: int) -> None:
    answer = "the same" if warm.logprobs == cold.logprobs else "DIFFERENT"
    print(
        f"{label}: first token in {warm.wait:.2f} s, {cold.wait / warm.wait:.0f} times sooner; "
        f"{warm.cached / tokens:.1%} cached; the answer is {answer}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.model.parent) as name, ThreadPoolExecutor(1) as pool:
        folder = Path(name)  # beside the model, since /tmp may be in memory
        command = [*shohin_command(arguments.model, arguments.threads), "--kv-disk", name]
        with until_killed(command) as server:
            prompt = random_prompt(server, arguments.tokens)
            cold = ask(server, prompt)
            time.sleep(SECONDS_TO_WRITE)
        size = sum(path.stat().st_size for path in folder.glob("*/*"))
        print(f"cold: first token in {cold.wait:.2f} s; {size / 2**20:,.0f} MiB written")
        with until_killed(command) as server:
            report("after a crash", ask(server, prompt), cold, len(prompt))
        forget(folder)
        with until_killed(command) as server:
            report("after a reboot", ask(server, prompt), cold, len(prompt))
        forget(folder)
        with until_killed(command) as server:
            streaming = pool.submit(ask, server, [1, 2], 48)
            time.sleep(0.3)
            report("beside a stream", warm := ask(server, prompt), cold, len(prompt))
            gaps = {end: 1000 * (end - start) for start, end in pairwise(streaming.result().arrivals)}
        before = median(gap for end, gap in gaps.items() if end < warm.sent)
        during = " ".join(f"{gap:.0f}" for end, gap in gaps.items() if warm.sent < end < warm.arrivals[1])
        print(f"the stream's gaps in ms: {before:.0f} before, and then {during}")


if __name__ == "__main__":
    main()
