from importlib.util import find_spec

# These import MLX. `pytest -m mlx` without it still fails, in the conformance suite.
collect_ignore = [] if find_spec("mlx") else ["test_executor.py", "test_kernels.py", "test_smollm2.py"]
