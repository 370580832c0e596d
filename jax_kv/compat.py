"""Every workaround for an older JAX, with its version. Delete each when support for that version ends."""

import jax

# XLA's CPU compiler converts a whole bf16 array in order to update a part of it.
WIDENS_BF16_TO_UPDATE = jax.__version_info__ < (0, 11)

# An optimization barrier is dropped before XLA decides which buffers to copy.
DROPS_BARRIERS_EARLY = jax.__version_info__ < (0, 11)

# `inline_mgpu` cannot be told that it only reads a ref, and nothing checks that inputs stay unwritten.
LACKS_READ_ONLY_REFS = jax.__version_info__ < (0, 12)

# `lax.top_k` may have no `is_stable`.
LACKS_UNSTABLE_TOP_K = jax.__version_info__ < (0, 11, 2)
