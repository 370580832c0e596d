"""Attention with no cache, for training: differentiable, with memory linear in the tokens."""

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from jax_kv.attention.scoring import Attended, Scoring
from jax_kv.attention.step import Call, fill_gaps
from jax_kv.attention.visibility import TokenVisibility
from jax_kv.sharding import auto_partition, split_of

_QUERY_BLOCK = 256
# Causal queries are taken in this many consecutive runs, the stages. A stage reads only the keys up to its
# last query, which skips most of the masked half.
_STAGES = 4


@jax.jit
def attend(call: Call) -> Attended:
    like_query = P(*split_of(call.query)[:3])
    return auto_partition(_attend, like_query)(call)


def _attend(call: Call) -> Attended:
    batch, tokens, heads, _ = call.query.shape
    chunk = call.chunk
    scoring = call.scoring.normalise(batch, heads)
    sinks = None if call.sinks is None else jnp.broadcast_to(call.sinks, heads).astype(jnp.float32)
    new = TokenVisibility.of(chunk)
    # Padding may hold NaN, which must reach neither the result nor the gradients.
    given = call.query, call.key, call.value
    query, key, value = jax.tree.map(lambda x: jnp.where(new.real[..., None, None], x, 0), given)

    def attend_stage(first: int, stop: int) -> Attended:
        """The results for tokens `first .. stop - 1`, with the token axis first."""

        @jax.checkpoint
        def attend_token(token: tuple[Array, TokenVisibility]) -> Attended:
            keys, values, earlier = jax.tree.map(lambda x: x[:, :stop], (key, value, new))
            distance, seen = earlier.seen_by(token[1], call.window)
            return _attend_densely(token[0], keys, values, distance, seen, scoring, sinks)

        queries = jax.tree.map(lambda x: x[:, first:stop].swapaxes(0, 1), (query, new))
        return lax.map(attend_token, queries, batch_size=_QUERY_BLOCK)

    causal = call.window.causal and chunk.chunk_mask is None
    size = -(-tokens // (_STAGES * _QUERY_BLOCK)) * _QUERY_BLOCK if causal else tokens
    stages = [attend_stage(first, min(first + size, tokens)) for first in range(0, tokens, size)]
    out, lse = jax.tree.map(lambda *parts: jnp.concatenate(parts).swapaxes(0, 1), *stages)
    out = out.astype(query.dtype)
    return Attended(fill_gaps(chunk, out, call.valid, 0), fill_gaps(chunk, lse, call.valid, -jnp.inf))


def _attend_densely(
    query: Array,
    key: Array,
    value: Array,
    distance: Array,
    seen: Array,
    scoring: Scoring,
    sinks: Array | None,
) -> Attended:
    """One query `[B, H, D]` in each row, over keys `[B, S, K, D]`. `distance` and `seen` are `[B, S]`."""
    batch, heads, dim = query.shape
    _, keys, kv_heads, _ = key.shape
    grouped = query.reshape(batch, kv_heads, -1, dim)
    products = jnp.einsum("bkgd,bskd->bkgs", grouped, key, preferred_element_type=jnp.float32)
    slopes = None if scoring.slopes is None else scoring.slopes.reshape(batch, kv_heads, -1, 1)
    logits = scoring.logits(products, distance[:, None, None], slopes)
    # Finite, so that a padding token that sees nothing has finite gradients.
    logits = jnp.where(seen[:, None, None], logits, jnp.finfo(jnp.float32).min)
    if sinks is not None:
        sink_logits = jnp.broadcast_to(sinks.reshape(kv_heads, -1, 1), (*logits.shape[:3], 1))
        logits = jnp.concatenate([logits, sink_logits], -1)
    row_max = lax.stop_gradient(logits.max(-1, keepdims=True))
    weights = jnp.exp(logits - row_max)
    row_sum = weights.sum(-1, keepdims=True)
    out = jnp.einsum("bkgs,bskd->bkgd", weights[..., :keys], value.astype(jnp.float32)) / row_sum
    lse = row_max + jnp.log(row_sum)
    return Attended(out.reshape(batch, heads, -1), lse.reshape(batch, heads))
