"""`sample`: the draw that `generate`, `stream` and `rollout` make, for callers with a loop of their own."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jax_kv import checks, sharding
from jax_kv.generation.advance import find_replicated_sharding
from jax_kv.generation.sampling import NO_TOKEN, pick_tokens
from jax_kv.generation.settings import Keys, Sampler, Setting, add_seeds, make_sampler


def sample(
    logits: Float[ArrayLike, "B vocab"],
    key: Keys | None,
    *,
    temperature: Setting = 1.0,
    top_k: Setting | None = None,
    top_p: Setting | None = None,
) -> Int[Array, " B"]:
    """Draws a token for each row: the one that `generate` would draw first from these logits with this key.

    The key and each setting may have one entry for each row, and may be traced. Settings that are not traced
    choose the cheapest method, so under `jit` pass `top_k` as a Python int where you can.

    Args:
      logits: They are read as float32. A token whose logit is -inf is never drawn.
      key: A JAX random key. Pass a new one at each step. It may be None if every row is greedy.
      temperature: 0 is greedy.
      top_k: Sample from this many best tokens. Of tokens that tie, the lower ids count as better.
      top_p: Then from the fewest best tokens whose probabilities reach this.

    Returns:
      int32 ids. The call does not wait for the logits, so it cannot raise for what only the device knows: a
      row gets -1 if its logits have NaN, +inf or nothing but -inf, or if a traced setting is out of range.
    """
    scores = checks.array("logits", logits, "float", ("B", "vocab"))
    if not scores.shape[1]:
        raise ValueError(f"logits must hold at least one token, got shape {list(scores.shape)}.")
    sampler = make_sampler(temperature, top_k, top_p, None, key, len(scores), seeded=False)
    if not checks.is_traced(scores, key, sampler):
        committed = isinstance(scores, Array) and scores.committed
        beside_logits = find_replicated_sharding([scores]) if committed else None
        scores = jax.device_put(scores)
        key, sampler = jax.device_put((key, sampler), beside_logits)
    return _sample(scores, key, sampler)


@jax.jit
def _sample(logits: Array, key: Keys | None, sampler: Sampler) -> Array:
    def sample_rows(logits: Array, key: Keys | None, sampler: Sampler) -> Array:
        counts = np.zeros(len(logits), np.int32)
        tokens = pick_tokens(add_seeds(sampler, key), lax.stop_gradient(logits), counts)
        return jnp.where(sampler.valid, tokens, NO_TOKEN)

    return sharding.auto_partition(sample_rows, sharding.row_split_of(logits))(logits, key, sampler)
