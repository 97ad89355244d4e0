"""Scores a small task with lm-evaluation-harness, through a server and through its own transformers back end.

It needs `lm-eval[api,hf]`, and a server on the same model: python -m tests.clients.harness.compare MODEL URL
"""

import sys
from pathlib import Path

import lm_eval

COMMON = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": str(Path(__file__).with_name("facts.jsonl"))}},
    "test_split": "test",
    "doc_to_text": "start",
}
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "endings", "doc_to_target": "right"},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "start"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{endings[right]}}",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False},
    },
}
TOLERANCE = 0.02  # in a log-likelihood; the server keeps keys and values in half precision


def evaluate(backend, **arguments):
    tasks = [{"task": name, **COMMON, **task} for name, task in TASKS.items()]
    outcome = lm_eval.simple_evaluate(backend, arguments, tasks, device="cpu", bootstrap_iters=0)
    print(backend, outcome["results"])
    return {
        name: [reply for each in outcome["samples"][name] for reply in each["filtered_resps"]]
        for name in TASKS
    }


def main(model, url):
    ours = evaluate("local-completions", model=model, base_url=f"{url}/v1/completions")
    theirs = evaluate("hf", pretrained=model, dtype="float32")
    scores = ([score for score, _ in each["choose"]] + each["read"] for each in (ours, theirs))
    gaps = [abs(one - other) for one, other in zip(*scores, strict=True)]
    print(f"The largest difference in {len(gaps)} log-likelihoods is {max(gaps):.4f}")
    assert max(gaps) < TOLERANCE
    assert [is_greedy for _, is_greedy in ours["choose"]] == [is_greedy for _, is_greedy in theirs["choose"]]
    assert ours["write"] == theirs["write"], (ours["write"], theirs["write"])


if __name__ == "__main__":
    main(*sys.argv[1:])
