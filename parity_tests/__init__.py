"""jax_kv beside PyTorch, in one process on one device. See docs/parity.md."""

import os

# Left alone, JAX takes three quarters of a GPU when it starts. It reads this then, not at import.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
