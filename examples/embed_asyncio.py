"""Stream a chat inside an asyncio program: python examples/embed_asyncio.py [MODEL]"""

import asyncio
import sys

import shohin


async def main(model: str | None = None) -> None:
    messages = [{"role": "user", "content": "How do I water a bonsai?"}]
    async with shohin.Engine(model) as engine, engine.stream_chat(messages, max_tokens=100) as stream:
        async for delta in stream:
            print(delta.text, end="", flush=True)
    print(f"\n\n{stream.usage.completion_tokens} tokens at {stream.rates.tokens_per_second:.0f} tokens/s")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
