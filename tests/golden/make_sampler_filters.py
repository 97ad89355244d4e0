"""Write sampler_filters.npz: the tokens that transformers' warpers keep. Needs `transformers` and `torch`."""

import itertools
from pathlib import Path

import numpy as np
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


def kept(logits, temperature, top_k, top_p, min_p):
    scores = TemperatureLogitsWarper(temperature)(None, torch.from_numpy(logits).double())
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    scores = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, scores))
    return scores.isfinite().numpy()


def main():
    logits = np.random.default_rng(0).standard_normal((3, 60), np.float32) * np.float32([[0.3], [1], [4]])
    settings = list(itertools.product((0.5, 1.0, 1.7), (0, 1, 20, 99), (0.0, 0.3, 0.9, 1.0), (0.0, 0.1, 1.0)))
    masks = [kept(logits, *setting) for setting in settings]
    np.savez_compressed(
        Path(__file__).with_name("sampler_filters.npz"), logits=logits, settings=settings, kept=masks
    )


if __name__ == "__main__":
    main()
