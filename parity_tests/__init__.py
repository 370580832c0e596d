"""jax_kv beside PyTorch, in one process on one device. See docs/parity.md."""

import os

# By default JAX takes three quarters of a GPU's memory. It reads this variable at first use, not at import.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# These files test the harness, the benchmarks or text handling, and would tell nothing about a GPU.
NOT_ABOUT_THE_GPU = [
    f"test_{name}.py"
    for name in (
        "benchmarks",
        "sampling_benchmarks",
        "function_option",
        "gpu_benchmarks",
        "gpu_check",
        "options",
        "reports",
        "tokenizer",
    )
]
