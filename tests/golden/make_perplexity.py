"""Record llama-perplexity's estimates and errors for the cases in tests/support/model_cases.py.

python -m tests.golden.make_perplexity path/to/llama-perplexity
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import model_cases as cases
from tests.support.model_files import write_tiny_model


def estimate(program, scratch, options):
    model, text = write_tiny_model(scratch / "model.gguf", **options), scratch / "text"
    text.write_bytes(cases.PERPLEXITY_TEXT.encode())
    command = [program, "-m", model, "-f", text, "-c", str(cases.PERPLEXITY_CHUNK), "-t", "1", "-fa", "off"]
    log = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stderr
    return list(map(float, re.search(r"PPL = ([\d.]+) \+/- ([\d.]+)", log).groups()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        found = {case: estimate(sys.argv[1], Path(folder), o) for case, o in cases.PERPLEXITY_CASES.items()}
    (cases.GOLDEN / "perplexity.json").write_text(json.dumps(found) + "\n")
