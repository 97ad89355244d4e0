"""Answer several questions in one batch, inside a trio program: python examples/embed_trio.py [MODEL]"""

import sys

import trio

import shohin

QUESTIONS = ["What is a bonsai?", "Name a tree that suits a small pot.", "When should a maple be pruned?"]


async def answer(engine: shohin.Engine, question: str) -> None:
    result = await engine.chat([{"role": "user", "content": question}], max_tokens=60, temperature=0)
    print(f"{question}\n{result.text}\n({result.rates.tokens_per_second:.0f} tokens/s)\n")


async def main(model: str | None = None) -> None:
    async with shohin.Engine(model) as engine, trio.open_nursery() as nursery:
        for question in QUESTIONS:
            nursery.start_soon(answer, engine, question)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
