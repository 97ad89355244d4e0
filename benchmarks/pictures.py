"""The time to the first token after a picture, against llama.cpp, and how long it silences another stream.

    python benchmarks/pictures.py model.gguf mmproj.gguf --peer path/to/llama.cpp/build/bin --size 1024 768

Both go through the HTTP servers, which take turns. Each picture is new, so no cache helps. The target is
1.5 times as soon. Without --peer it measures the silence, which may be 4 times that beside a plain prompt.
"""

import argparse
import asyncio
import base64
import http.client
import io
import json
import time
from pathlib import Path
from random import Random
from statistics import median

from isolation import PLAIN, Body, beside_a_stream, tokens
from PIL import Image
from servers import Server, llama_command, peak_memory, serving, shohin_command

ROUTE = "/v1/chat/completions"
CONTEXT = 4096


def question(size: tuple[int, int], seed: object) -> Body:
    width, height = (side // 8 for side in size)
    blotches = Image.frombytes("RGB", (width, height), Random(repr(seed)).randbytes(3 * width * height))
    blotches.resize(size).save(file := io.BytesIO(), "JPEG")
    picture = {"url": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"}
    content = [{"type": "image_url", "image_url": picture}, {"type": "text", "text": "What is this?"}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}


def first_token(server: Server, body: Body) -> tuple[float, int]:
    """The seconds that it took, and the prompt's length."""
    connection, began = http.client.HTTPConnection("127.0.0.1", server.port), time.perf_counter()
    connection.request("POST", ROUTE, json.dumps(body), {"Content-Type": "application/json"})
    reply = json.load(connection.getresponse())
    connection.close()
    if "usage" not in reply:
        raise RuntimeError(reply)
    return time.perf_counter() - began, reply["usage"]["prompt_tokens"]


def race(ours: Server, peer: Server, size: tuple[int, int], rounds: int) -> None:
    ratios = []
    for seed in range(rounds):
        (own, length), (theirs, their_length) = (
            first_token(each, question(size, seed)) for each in (ours, peer)
        )
        print(f"{own:.2f} s for {length} tokens, against {theirs:.2f} s for {their_length}", flush=True)
        ratios.append(theirs / own)
    peaks = [peak_memory(server.pid) / 1e6 for server in (ours, peer)]
    print(f"{median(ratios):.2f} times as soon; peak memory {peaks[0]:.0f} MB against {peaks[1]:.0f}")


async def silence(server: Server, size: tuple[int, int], rounds: int) -> None:
    """The first round has the tower's loading too."""
    for seed in range(rounds):
        body = question(size, seed)
        costly = await beside_a_stream(server, body, ROUTE)
        prompt = tokens(Random(seed), first_token(server, body)[1])
        plain = await beside_a_stream(server, PLAIN | {"prompt": prompt, "max_tokens": 1})
        print(
            f"silence {1e3 * costly.silence:.0f} ms, and {1e3 * plain.silence:.0f} beside a plain prompt: "
            f"{costly.silence / plain.silence:.1f}x; /health {1e3 * costly.health:.0f} ms; "
            f"status {costly.status} in {costly.seconds:.1f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("mmproj")
    parser.add_argument("--peer", type=Path, help="the folder that holds llama-server")
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 768), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    model, threads, size, projector = (
        arguments.model,
        arguments.threads,
        tuple(arguments.size),
        ["--mmproj", arguments.mmproj],
    )
    with serving(shohin_command(model, threads) + projector) as ours:
        if arguments.peer is None:
            asyncio.run(silence(ours, size, arguments.rounds))
            return
        # llama.cpp has its tower loaded once it is ready. A thin strip is the quickest way to load ours.
        first_token(ours, question((512, 8), "warm"))
        with serving(llama_command(arguments.peer, model, threads, 1, CONTEXT) + projector) as peer:
            race(ours, peer, size, arguments.rounds)


if __name__ == "__main__":
    main()
