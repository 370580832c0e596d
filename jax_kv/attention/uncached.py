"""Causal attention with no cache, for training: differentiable, with memory linear in the tokens."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.calls import Call
from jax_kv.backends.operands import KeyRange

_QUERY_BLOCK = 256
_STAGES = 4  # Each stage reads only the keys up to its last query, which skips most of the masked half.


@jax.jit
def uncached_attention(call: Call) -> Array:
    query, key, value, _, scoring, window, sinks, _ = call
    mask = call.real
    batch, tokens, heads, dim = query.shape
    scoring = scoring.normalised(batch, heads)
    sinks = None if sinks is None else jnp.broadcast_to(sinks, heads).astype(jnp.float32)
    kv_heads = key.shape[2]
    # Padding may hold NaN, which must reach neither the result nor the gradients.
    query, key, value = (jnp.where(mask[..., None, None], x, 0) for x in (query, key, value))
    positions = jnp.cumsum(mask, axis=1, dtype=jnp.int32) - 1
    key_range = KeyRange.causal(positions[:, -1] + 1, positions[:, -1] + 1, window)
    slopes = None if scoring.slopes is None else scoring.slopes.reshape(batch, kv_heads, -1, 1)

    def one_token(query: Array, position: Array, keys: int) -> Array:
        """`query` `[B, H, D]` over the first `keys` tokens."""
        grouped = query.reshape(batch, kv_heads, -1, dim)
        products = jnp.einsum("bkgd,bskd->bkgs", grouped, key[:, :keys], preferred_element_type=jnp.float32)
        distance = (position[:, None] - positions[:, :keys])[:, None, None]
        seen = mask[:, None, None, :keys] & key_range.window().covers(distance)
        # Finite, so that a padding token that sees nothing has finite gradients.
        logits = jnp.where(seen, scoring.logits(products, distance, slopes), jnp.finfo(jnp.float32).min)
        if sinks is not None:
            logits = jnp.concatenate(
                [logits, jnp.broadcast_to(sinks.reshape(kv_heads, -1, 1), (*logits.shape[:3], 1))], -1
            )
        weights = jax.nn.softmax(logits)[..., :keys]
        return jnp.einsum("bkgs,bskd->bkgd", weights, value[:, :keys].astype(jnp.float32)).reshape(
            query.shape
        )

    def stage(first: int, stop: int) -> Array:
        xs = query[:, first:stop].swapaxes(0, 1), positions[:, first:stop].T
        return lax.map(jax.checkpoint(lambda x: one_token(x[0], x[1], stop)), xs, batch_size=_QUERY_BLOCK)

    step = -(-tokens // (_STAGES * _QUERY_BLOCK)) * _QUERY_BLOCK
    out = jnp.concatenate([stage(first, min(first + step, tokens)) for first in range(0, tokens, step)])
    out = jnp.where(call.valid[:, None, None, None], out.swapaxes(0, 1), jnp.nan)
    return jnp.where(mask[..., None, None], out, 0).astype(query.dtype)
