"""Attention with no cache, for training: differentiable, with memory linear in the tokens."""

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from jax_kv.backends.calls import Call
from jax_kv.backends.operands import UNBOUNDED, Attended, Window
from jax_kv.sharding import auto_partition, split_of

_QUERY_BLOCK = 256
# Causal queries are taken in this many consecutive runs, the stages. A stage reads only the keys up to its
# last query, which skips most of the masked half.
_STAGES = 4


@jax.jit
def uncached_attention(call: Call) -> Attended:
    like_query = P(*split_of(call.query)[:3])
    return auto_partition(_attend, like_query)(call)


def _attend(call: Call) -> Attended:
    chunk = call.chunk
    real = call.chunk.real
    batch, tokens, heads, dim = call.query.shape
    scoring = call.scoring.normalised(batch, heads)
    sinks = None if call.sinks is None else jnp.broadcast_to(call.sinks, heads).astype(jnp.float32)
    # Padding may hold NaN, which must reach neither the result nor the gradients.
    given = call.query, call.key, call.value
    query, key, value = jax.tree.map(lambda x: jnp.where(real[..., None, None], x, 0), given)
    kv_heads = key.shape[2]
    positions = chunk.positions(None)
    ids = chunk.segment_ids
    causal = call.causal and chunk.chunk_mask is None
    window = Window(UNBOUNDED if call.window is None else call.window - 1, 0 if causal else UNBOUNDED)
    slopes = None if scoring.slopes is None else scoring.slopes.reshape(batch, kv_heads, -1, 1)
    sees = None if chunk.chunk_mask is None else chunk.chunk_mask | jnp.eye(tokens, dtype=bool)[None]

    def one_token(
        keys: int, query: Array, position: Array, segment: Array | None, sees: Array | None
    ) -> Attended:
        """`query` `[B, H, D]` over the first `keys` tokens."""
        grouped = query.reshape(batch, kv_heads, -1, dim)
        products = jnp.einsum("bkgd,bskd->bkgs", grouped, key[:, :keys], preferred_element_type=jnp.float32)
        distance = position[:, None] - positions[:, :keys]
        seen = real[:, :keys] & window.covers(distance)
        if ids is not None and segment is not None:
            seen &= ids[:, :keys] == segment[:, None]
        if sees is not None:
            seen &= sees
        logits = scoring.logits(products, distance[:, None, None], slopes)
        # Finite, so that a padding token that sees nothing has finite gradients.
        logits = jnp.where(seen[:, None, None], logits, jnp.finfo(jnp.float32).min)
        if sinks is not None:
            logits = jnp.concatenate(
                [logits, jnp.broadcast_to(sinks.reshape(kv_heads, -1, 1), (*logits.shape[:3], 1))], -1
            )
        row_max = lax.stop_gradient(logits.max(-1, keepdims=True))
        weights = jnp.exp(logits - row_max)
        row_sum = weights.sum(-1, keepdims=True)
        acc = jnp.einsum("bkgs,bskd->bkgd", weights[..., :keys], value[:, :keys].astype(jnp.float32))
        out = acc / row_sum
        lse = row_max + jnp.log(row_sum)
        return Attended(out.reshape(batch, heads, -1), lse.reshape(batch, heads))

    def stage(first: int, stop: int) -> Attended:
        """The results for tokens `first .. stop - 1`, with the token axis first."""
        xs = jax.tree.map(lambda x: x[:, first:stop].swapaxes(0, 1), (query, positions, ids, sees))
        return lax.map(jax.checkpoint(lambda x: one_token(stop, *x)), xs, batch_size=_QUERY_BLOCK)

    step = -(-tokens // (_STAGES * _QUERY_BLOCK)) * _QUERY_BLOCK if causal else tokens
    stages = [stage(first, min(first + step, tokens)) for first in range(0, tokens, step)]
    out, lse = jax.tree.map(lambda *parts: jnp.concatenate(parts).swapaxes(0, 1), *stages)
    return call.blanked(Attended(out.astype(query.dtype), lse), call.valid)
