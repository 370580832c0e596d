"""FlashAttention's backward pass over packed sequences, in XLA.

Each tile's probabilities are recomputed from the saved log-sum-exp, so memory is linear in the tokens. The
loops visit only the tiles in which some query sees some key, and no tile mixes two sequences.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.operands import Attended, KeyRange, Scoring
from jax_kv.cache import ragged

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

# Pairs (length, tile size): a sequence takes the first pair whose length its queries or keys exceed. Large
# tiles spread the cost of an iteration. Small tiles waste little at a sequence's end and on its diagonal.
_TILES = ((2048, 256), (96, 128), (0, 32))


class Gradients(NamedTuple):
    query: Array
    keys: Array
    values: Array
    scoring: Scoring


class _Queries(NamedTuple):
    """What the pass reads for each query."""

    query: Array  # [N, H, D]
    d_out: Array  # [N, H, D]
    lse: Array  # float32 [N, H]
    delta: Array  # float32 [N, H]: FlashAttention's D, rowsum(d_out * out), less the lse's cotangent


class _Block(NamedTuple):
    """A slice of packed tokens, shifted back to stay within the array. The tokens asked for are `live`."""

    begin: Array
    live: Array  # bool [size]

    @classmethod
    def of(cls, first: Array, stop: Array, size: int, total: int) -> "_Block":
        begin = jnp.minimum(first, total - size)
        tokens = begin + jnp.arange(size, dtype=jnp.int32)
        return cls(begin, (tokens >= first) & (tokens < stop))

    @property
    def tokens(self) -> Array:
        return self.begin + jnp.arange(len(self.live), dtype=jnp.int32)

    def read(self, array: Array) -> Array:
        """The slice, heads first. Tokens that are not live are 0, as a zero weight would not cancel NaN."""
        return self._only_live(self._slice(array)).swapaxes(0, 1)

    def add(self, array: Array, heads_first: Array) -> Array:
        total = self._slice(array) + self._only_live(heads_first.swapaxes(0, 1))
        return lax.dynamic_update_slice_in_dim(array, total, self.begin, 0)

    def _slice(self, array: Array) -> Array:
        return lax.dynamic_slice_in_dim(array, self.begin, len(self.live))

    def _only_live(self, block: Array) -> Array:
        return jnp.where(jnp.expand_dims(self.live, range(1, block.ndim)), block, 0)


def backward(
    query: Array,
    keys: Array,
    values: Array,
    attended: Attended,
    cotangent: Attended,
    key_range: KeyRange,
    scoring: Scoring,
) -> Gradients:
    """The tokens are `[N, heads, D]`, and `key_range` gives each sequence's offsets in them."""
    assert key_range.start is not None
    delta = (attended.out.astype(jnp.float32) * cotangent.out.astype(jnp.float32)).sum(-1) - cotangent.lse
    queries = _Queries(query, cotangent.out, attended.lse, delta)
    primals = Gradients(query, keys, values, scoring)
    sums = jax.tree.map(lambda array: jnp.zeros_like(array, jnp.float32), primals)
    lengths = jnp.maximum(key_range.queries, key_range.end - key_range.start)
    waiting = lengths > 0
    for above, size in _TILES:
        if above < max(len(query), len(keys)):
            chosen, waiting = waiting & (lengths > above), waiting & (lengths <= above)
            sums = _add_sequences(sums, chosen, size, queries, keys, values, key_range, scoring)
    return jax.tree.map(lambda total, primal: total.astype(primal.dtype), sums, primals)


def _add_sequences(
    sums: Gradients,
    chosen: Array,
    size: int,
    queries: _Queries,
    keys: Array,
    values: Array,
    key_range: KeyRange,
    scoring: Scoring,
) -> Gradients:
    """Adds the gradients of the `chosen` sequences, bool `[B]`, in tiles of `size` queries and keys."""
    (total, heads, dim), (total_keys, kv_heads, _) = queries.query.shape, keys.shape
    block_q, block_k = min(size, total), min(size, total_keys)
    blocks = jnp.where(chosen, -(-key_range.queries // block_q), 0)
    rows, ranks = ragged.end_to_end(blocks, total // block_q + len(blocks))

    def add_query_block(index: Array, sums: Gradients) -> Gradients:
        assert key_range.packed_at is not None
        row, first = rows[index], ranks[index] * block_q
        offset = key_range.packed_at[row]
        block = _Block.of(offset + first, offset + key_range.queries[row], block_q, total)
        grouped = _Queries(*(x.reshape(kv_heads, -1, *x.shape[1:]) for x in map(block.read, queries)))
        positions = key_range.position(row) + block.tokens - offset
        low, high = key_range.visible(row, first, first + block_q)

        def add_tile(nth: Array, sums: Gradients) -> Gradients:
            key_block = _Block.of(low + nth * block_k, high, block_k, total_keys)
            distance = positions[:, None] - key_block.tokens[None]
            seen = block.live[:, None] & key_block.live[None] & key_range.window().covers(distance)
            new = _tile(grouped, key_block.read(keys), key_block.read(values), scoring, row, distance, seen)
            return Gradients(
                sums.query + new.query,
                key_block.add(sums.keys, new.keys),
                key_block.add(sums.values, new.values),
                jax.tree.map(jnp.add, sums.scoring, new.scoring),
            )

        own = sums._replace(query=jnp.zeros_like(grouped.query, jnp.float32))
        own = lax.fori_loop(jnp.int32(0), -((low - high) // block_k), add_tile, own)
        return own._replace(query=block.add(sums.query, own.query.reshape(heads, block_q, dim)))

    return lax.fori_loop(jnp.int32(0), blocks.sum(dtype=jnp.int32), add_query_block, sums)


def _tile(
    queries: _Queries, keys: Array, values: Array, scoring: Scoring, row: Array, distance: Array, seen: Array
) -> Gradients:
    """One tile's share of the gradients, for `queries` `[K, G, T, ...]` and `keys` `[K, S, D]`."""
    query, d_out, lse, delta = queries

    def to_logits(products: Array, scoring: Scoring) -> Array:
        slopes = None if scoring.slopes is None else scoring.slopes[row].reshape(len(keys), -1, 1, 1)
        return scoring.logits(products, distance[None, None], slopes)

    logits, from_logits = jax.vjp(to_logits, _einsum("kgtd,ksd->kgts", query, keys), scoring)
    probabilities = jnp.exp(jnp.where(seen[None, None], logits - lse[..., None], -jnp.inf))
    d_logits = probabilities * (_einsum("kgtd,ksd->kgts", d_out, values) - delta[..., None])
    d_products, d_scoring = from_logits(d_logits)
    d_products = d_products.astype(query.dtype)
    return Gradients(
        _einsum("kgts,ksd->kgtd", d_products, keys),
        _einsum("kgts,kgtd->ksd", d_products, query),
        _einsum("kgts,kgtd->ksd", probabilities.astype(query.dtype), d_out),
        d_scoring,
    )
