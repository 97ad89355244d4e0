"""Stream a chat from `shohin serve`, with nothing but the standard library.

python examples/sse_client.py "Why is the sky blue?" --url http://127.0.0.1:8080
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen


def stream_chat(url: str, prompt: str, max_tokens: int) -> Iterator[str]:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, "stream": True}
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("SHOHIN_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    with urlopen(Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)) as response:
        for line in response:
            if not line.startswith(b"data: "):  # a blank line between events, or a keep-alive comment
                continue
            data = line.removeprefix(b"data: ").strip()
            if data == b"[DONE]":
                return
            event = json.loads(data)
            if "error" in event:  # the status was sent long ago, so a late failure is an event
                sys.exit(event["error"]["message"])
            yield event["choices"][0]["delta"].get("content", "")
    sys.exit("the stream was cut short")


def main() -> None:
    parser = argparse.ArgumentParser(description="Stream a chat from `shohin serve`.")
    parser.add_argument("prompt")
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--max-tokens", type=int, default=256)
    arguments = parser.parse_args()
    try:
        for text in stream_chat(arguments.url, arguments.prompt, arguments.max_tokens):
            print("".join(char for char in text if char.isprintable() or char.isspace()), end="", flush=True)
    except HTTPError as error:
        sys.exit(json.load(error)["error"]["message"])
    except URLError as error:
        sys.exit(f"cannot reach {arguments.url}: {error.reason}")
    print()


if __name__ == "__main__":
    main()
