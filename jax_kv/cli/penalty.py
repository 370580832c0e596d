"""Extends the repetition penalty to the earlier turns of a chat.

`stream` penalises the tokens of its own call, and a chat passes `stream` only the tokens that are not cached.
Without this module a reply would depend on how much of the cache happened to be reused.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_kv.generation.sampling import LogitsFn, penalised


def penalise_cached(
    cached: Sequence[int], prompt: Sequence[int], penalty: float, vocab_size: int
) -> LogitsFn:
    """A `logits_fn` for one row. Its arrays are traced, so a new turn compiles nothing."""
    only_cached = np.isin(np.arange(vocab_size), list({*cached} - {*prompt}))
    return jax.tree_util.Partial(_penalise, only_cached, np.asarray(penalty, np.float32))


def _penalise(
    only_cached: jax.Array, penalty: jax.Array, logits: jax.Array, tokens: jax.Array, step: jax.Array
) -> jax.Array:
    written = jnp.where(jnp.arange(tokens.shape[1]) < step, tokens[0], logits.shape[1])
    # `stream` penalises the reply's own tokens.
    unpenalised = only_cached.at[written].set(False, mode="drop")
    return penalised(logits, unpenalised[None], penalty)
