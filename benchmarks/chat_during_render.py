"""The longest pause in a chat stream while the same server renders a picture.

    python benchmarks/chat_during_render.py model.gguf image-pack --size 512x512 --steps 4

Target: no pause of over a second. The exit status is 1 if there is one.
"""

import argparse
import http.client
import json
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from servers import serving, shohin_command

TARGET_SECONDS = 1.0
IDLE_SECONDS = 3.0
ANSWER_TOKENS = 256


def post(connection: http.client.HTTPConnection, path: str, body: dict[str, Any]) -> http.client.HTTPResponse:
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(f"{path}: {response.read().decode()}")
    return response


def chat_until(port: int, done: threading.Event) -> list[float]:
    """When each token arrived. One answer follows another, so some gaps include a short prefill."""
    body = {"messages": [{"role": "user", "content": "Go on."}], "max_tokens": ANSWER_TOKENS, "seed": 0}
    # Log-probabilities make an event of every token, even one that is only part of a character.
    body |= {"stream": True, "ignore_eos": True, "logprobs": True}
    arrivals = [time.perf_counter()]
    while not done.is_set():
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for line in post(connection, "/v1/chat/completions", body):
                if b'"logprob":' in line:
                    arrivals.append(time.perf_counter())
                    if done.is_set():
                        break
                elif line.startswith(b'data: {"error"'):
                    raise RuntimeError(line.decode())
    return arrivals


def render(port: int, size: str, steps: int) -> None:
    body = {"prompt": "A bonsai on a stone table", "size": size, "steps": steps, "seed": 42}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        [picture] = json.load(post(connection, "/v1/images/generations", body))["data"]
    print("render: " + ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in picture["timings"].items()))


def longest_pause(port: int, name: str, work: Callable[[], None]) -> float:
    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        chatting = pool.submit(chat_until, port, done)
        try:
            work()
        finally:
            done.set()
    arrivals = chatting.result()
    gaps = {start - arrivals[0]: end - start for start, end in pairwise(arrivals)}
    when, longest = max(gaps.items(), key=lambda gap: gap[1])
    print(
        f"chat {name}: {len(gaps) / sum(gaps.values()):.1f} tokens/s, median gap "
        f"{1000 * median(gaps.values()):.0f} ms, longest {1000 * longest:.0f} ms ({when:.1f} s in)"
    )
    return longest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("image_model")
    parser.add_argument("--size", default="512x512")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--threads", type=int, default=2)
    arguments, flags = parser.parse_known_args()  # the rest are the server's
    command = [*shohin_command(arguments.model, arguments.threads), "--image-model", arguments.image_model]
    with serving([*command, *flags]) as server:
        longest_pause(server.port, "alone", lambda: time.sleep(IDLE_SECONDS))
        longest = longest_pause(
            server.port, "during the render", lambda: render(server.port, arguments.size, arguments.steps)
        )
    sys.exit(longest > TARGET_SECONDS)


if __name__ == "__main__":
    main()
