"""Ask about the text files in a folder: python examples/ask_documents.py [FOLDER [QUESTION [MODEL]]]"""

import asyncio
import sys
from collections.abc import Iterator
from pathlib import Path

import shohin

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def passages_in(folder: Path) -> Iterator[str]:
    """Runs of 100 words that overlap by 20, each under the name of its file."""
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if (
            path.suffix.lower() in (".md", ".txt")
            and path.is_file()
            and not any(p[0] == "." for p in name.parts)
        ):
            words = path.read_text(encoding="utf-8-sig", errors="replace").split()
            for start in range(0, len(words), 80):
                yield f"[{name}] {' '.join(words[start : start + 100])}"


async def main(folder: str = ".", question: str = "What is this about?", model: str | None = None) -> None:
    passages = list(passages_in(Path(folder))) or sys.exit(
        f"there is no text in a .md or .txt file in {folder}"
    )
    device = shohin.Device()
    async with (
        shohin.Encoder(EMBEDDER, device=device) as embedder,
        shohin.Encoder(RERANKER, device=device) as reranker,
        shohin.Engine(model, device=device) as engine,
    ):
        index = (await embedder.embed(passages, truncate=True)).vectors
        [query] = (await embedder.embed(question, prompt_name="query", truncate=True)).vectors
        nearest = [passages[row] for row in (-index @ query).argsort()[:20]]
        ranking = await reranker.rerank(question, nearest, top_n=3, truncate=True)
        notes = "\n\n".join(nearest[each.index] for each in ranking.results)
        messages = [{"role": "user", "content": f"{notes}\n\nAnswer from the notes above. {question}"}]
        async with engine.stream_chat(messages, max_tokens=200) as stream:
            async for delta in stream:
                print(delta.text, end="", flush=True)
    print(f"\n\nFrom:\n\n{notes}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
