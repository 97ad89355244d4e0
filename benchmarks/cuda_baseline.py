"""The same shape of model in plain PyTorch at bf16: fused QKV, a static cache, and each step a CUDA graph."""

import time

import torch
from make_model import HEAD_SIZE, KV_HEADS, VOCAB_SIZE, Shape
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu


def _random(*size: int) -> torch.Tensor:
    return torch.randn(size, device="cuda", dtype=torch.bfloat16) * size[-1] ** -0.5


class Baseline:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        queries, hidden = shape.heads * HEAD_SIZE, shape.hidden
        sizes = (
            (queries + 2 * KV_HEADS * HEAD_SIZE, hidden),
            (hidden, queries),
            (2 * shape.inner, hidden),
            (hidden, shape.inner),
        )
        self.blocks = [[_random(*size) for size in sizes] for _ in range(shape.layers)]
        self.embedding = _random(VOCAB_SIZE + -VOCAB_SIZE % 64, hidden)  # cuBLAS is slow on odd sizes
        self.gain, self.head_gain = _random(hidden), _random(HEAD_SIZE)

    @torch.inference_mode()
    def tokens_per_second(self, streams: int, count: int, context: int) -> float:
        """Over steps that give each stream `count` more tokens, which end at `context`."""
        ids = torch.randint(VOCAB_SIZE, (streams, count), device="cuda")
        cache = _random(self.shape.layers, 2, streams, KV_HEADS, context, HEAD_SIZE)
        rotation = _random(2, count, HEAD_SIZE)
        self._step(ids, cache, rotation)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            chosen = self._step(ids, cache, rotation)
        seconds = []
        for _ in range(9):
            started = time.perf_counter()
            graph.replay()
            chosen.tolist()
            seconds.append(time.perf_counter() - started)
        return streams * count / sorted(seconds)[len(seconds) // 2]

    def _step(self, ids: torch.Tensor, cache: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
        x, count, heads = self.embedding[ids], ids.shape[1], self.shape.heads
        for (qkv, output, gate_up, down), (keys, values) in zip(self.blocks, cache, strict=True):
            mixed = linear(self._norm(x), qkv).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            turned = rms_norm(mixed[:, : heads + KV_HEADS], (HEAD_SIZE,), self.head_gain)
            turned = turned * rotation[0] + turned.roll(HEAD_SIZE // 2, -1) * rotation[1]
            keys[:, :, -count:], values[:, :, -count:] = turned[:, heads:], mixed[:, heads + KV_HEADS :]
            attended = scaled_dot_product_attention(
                turned[:, :heads], keys, values, is_causal=count > 1, enable_gqa=True
            )
            x = x + linear(attended.transpose(1, 2).flatten(2), output)
            gate, up = linear(self._norm(x), gate_up).chunk(2, -1)
            x = x + linear(silu(gate) * up, down)
        return linear(self._norm(x[:, -1]), self.embedding).argmax(-1)

    def _norm(self, x: torch.Tensor) -> torch.Tensor:
        return rms_norm(x, (self.shape.hidden,), self.gain)
