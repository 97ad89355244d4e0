"""Where a hybrid's step goes on the CPU, and the memory in which it serves a long chat.

    python benchmarks/hybrids.py steps pq2_0.gguf ptq1_0.gguf
    python benchmarks/hybrids.py memory 27b-pq2_0.gguf

`steps` takes turns among the models and the bandwidth probe. Rotation is fused with the norm and the
rounding of a matmul's input, so its share is an upper bound that counts all three.
"""

import argparse
import http.client
import json
import sys
from collections import Counter
from pathlib import Path
from statistics import median
from time import perf_counter

from servers import peak_memory, serving

from shohin.api.cli.bench import _bytes_per_token
from shohin.kernels.batch import Draw, Limits, Sampler, Span
from shohin.kernels.cpu import CpuBackend
from shohin.models import load_model

PROMPT_TOKENS = 256
STEPS_IN_A_TURN = 8
CHAT_TOKENS = 8192
PARTS = {"delta": "recurrence", "activations": "rotation", "hadamard": "rotation", "matmul": "matmuls"}


class Runner:
    def __init__(self, path: Path, backend: CpuBackend) -> None:
        model = load_model(path)
        self.step_bytes = _bytes_per_token(model)
        self._kv = model.network.kv_shape
        limits = Limits(PROMPT_TOKENS, 1, 1, PROMPT_TOKENS, self._kv.sequence_bytes(PROMPT_TOKENS))
        self._executor = backend.load(model.network, limits)

    def decode(self) -> float:
        """Seconds a step."""
        self._executor.run([self._span(1, 0)])
        began = perf_counter()
        for position in range(1, 1 + STEPS_IN_A_TURN):
            self._executor.run([self._span(1, position)])
        return (perf_counter() - began) / STEPS_IN_A_TURN

    def shares(self, tokens: int, steps: int) -> str:
        timed = [self._time_parts(self._span(tokens, step * tokens)) for step in range(steps)]
        shares = Counter({part: median(each[part] / each.total() for each in timed) for part in timed[0]})
        return ", ".join(f"{part} {share:.1%}" for part, share in shares.most_common())

    def _time_parts(self, span: Span) -> Counter:
        """Run the step's kernel calls one by one, in their order."""
        executor, seconds = self._executor, Counter()
        executor._recorder.step.write([span])
        for index, call in enumerate(executor._recorder.calls):
            began = perf_counter()
            executor._team.run(executor._program.part(index, index + 1))
            seconds[PARTS.get(call.kernel.factory.partition(".")[0], "the rest")] += perf_counter() - began
        return seconds

    def _span(self, tokens: int, start: int) -> Span:
        return Span.alone(self._kv, range(1000 + start, 1000 + start + tokens), start, [Draw(Sampler())])


def steps(paths: list[Path], rounds: int) -> None:
    backend = CpuBackend(2)
    runners = [Runner(path, backend) for path in paths]
    turns = [(backend.bandwidth(), [runner.decode() for runner in runners]) for _ in range(rounds)]
    print(f"bandwidth {median(bandwidth for bandwidth, _ in turns) / 1e9:.1f} GB/s")
    for index, (path, runner) in enumerate(zip(paths, runners, strict=True)):
        share = median(runner.step_bytes / times[index] / bandwidth for bandwidth, times in turns)
        pace = 1 / median(times[index] for _, times in turns)
        ratio = median(times[0] / times[index] for _, times in turns)
        print(f"{path.name}: {pace:.1f} tokens/s, {ratio:.2f}x the first, {share:.0%} of the bandwidth")
        print(f"  decode: {runner.shares(1, STEPS_IN_A_TURN)}\n  prefill: {runner.shares(PROMPT_TOKENS, 1)}")


def memory(path: Path) -> None:
    """The server has its default settings."""
    with serving([sys.executable, "-m", "shohin", "serve", "--model", str(path)]) as server:
        print(f"ready in {server.seconds_to_ready:.1f} s, {peak_memory(server.pid) / 1e9:.2f} GB", flush=True)
        messages, total, connection = [], 0, http.client.HTTPConnection("127.0.0.1", server.port)
        for turns_left in range(4, 0, -1):
            messages.append({"role": "user", "content": " tree" * ((CHAT_TOKENS - total) // turns_left)})
            body = {"messages": messages, "max_tokens": 16, "ignore_eos": True}
            connection.request("POST", "/v1/chat/completions", json.dumps(body))
            reply = json.load(connection.getresponse())
            messages.append(reply["choices"][0]["message"])
            total, cached = reply["usage"]["total_tokens"], reply["usage"]["prompt_tokens_details"]
            print(f"{total} tokens, {cached}: peak {peak_memory(server.pid) / 1e9:.2f} GB", flush=True)
    size = path.stat().st_size / 1e9
    print(f"the file has {size:.2f} GB, so the target is {1.1 * size + 1.5:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=["steps", "memory"])
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if arguments.work == "steps":
        steps(arguments.models, arguments.rounds)
    else:
        memory(*arguments.models)
