"""How often a draft model guesses a constrained answer's next token, blind and under the grammar's mask.

python benchmarks/draft_masks.py smollm2-1.7b-q8_0.gguf smollm2-135m-q8_0.gguf
"""

import argparse
import asyncio
from contextlib import closing

from speculation import EXTRACTIONS, PERSON, PROMPTS, conversation

from shohin import Engine, GenerationOptions
from shohin.kernels.batch import Draw, Limits, Sampler, Span
from shohin.kernels.kv import pages_for
from shohin.kernels.registry import open_backend
from shohin.models import load_model
from shohin.runtime.constraining import Constrainer
from shohin.runtime.language import Language

CONTEXT, MAX_TOKENS = 512, 200
CASES = {
    "[0-9]{4}": ({"regex": "[0-9]{4}"}, PROMPTS["identifiers"]),
    "five-field schema": ({"json_schema": PERSON}, EXTRACTIONS),
}


async def answer(target, prompts, options):
    async with Engine(target, context_length=CONTEXT) as engine:
        asking = (engine.complete(each, temperature=0, max_tokens=MAX_TOKENS, **options) for each in prompts)
        return [result.choices[0].tokens for result in await asyncio.gather(*asking)]


def main(arguments):
    draft = load_model(arguments.draft)
    constrainer, page_bytes = (
        Constrainer(Language.of(draft), is_shared=False),
        draft.network.kv_shape.page_bytes,
    )
    pages = [index * page_bytes for index in range(pages_for(CONTEXT))]
    limits = Limits(CONTEXT, 1, MAX_TOKENS, CONTEXT, len(pages) * page_bytes)
    with closing(open_backend("auto", None).load(draft.network, limits)) as executor:
        for name, (options, texts) in CASES.items():
            prompts = [draft.template.encode(conversation(text)) for text in texts[: arguments.prompts]]
            blind = aware = total = 0
            for prompt, tokens in zip(
                prompts, asyncio.run(answer(arguments.target, prompts, options)), strict=True
            ):
                (matcher,) = constrainer.matchers(
                    GenerationOptions(**options), (), prompt, MAX_TOKENS, is_chat=False
                )
                draws = []
                for token in tokens:
                    draws.append(Draw(Sampler(), mask=matcher.mask()))
                    matcher.consume(token)
                guesses = executor.run([Span([*prompt, *tokens[:-1]], 0, pages, draws)])
                aware += sum(guess == token for guess, token in zip(guesses, tokens, strict=True))
                blind += sum(executor.logits(row).argmax() == token for row, token in enumerate(tokens))
                total += len(tokens)
            print(f"{name}: {blind / total:.0%} blind and {aware / total:.0%} masked, of {total} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("--prompts", type=int, default=12)
    main(parser.parse_args())
