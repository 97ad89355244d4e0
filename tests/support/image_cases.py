"""What tests/golden/images.npz records."""

PROMPT = "hello, a bonsai in the snow ❄"
SEED, STEPS, WIDTH, HEIGHT = 42, 3, 96, 64
VARIANTS = {"ternary": 2, "binary": 1}
TEXT_ROWS = slice(None, None, 7)  # of the prompt and of its padding; all would make a large file

NOISE_SEEDS = (0, 42, 2**32 + 5, 2**63 - 1)
NOISE_COUNT = 1024
SCHEDULES = ((1, 1), (2, 576), (4, 1024), (8, 4096), (50, 4300), (4, 4301))  # steps, and tokens
