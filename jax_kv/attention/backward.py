"""FlashAttention's backward pass over packed sequences, in XLA.

Each tile's probabilities are recomputed, so memory is linear in the tokens. The loops visit only the tiles in
which some query sees some key, and no tile mixes two sequences.

FlashAttention takes each softmax's normaliser from the forward pass. Where logits are large, that rounded
number does not fit the recomputed logits: the probabilities do not add up to 1, and the logits' gradients
do not add up to 0, so whatever the keys have in common leaks into the queries' gradient. Here a block of
queries sweeps its tiles twice, and the first sweep sums what the second needs.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.attention.scoring import FLOOR, Scoring
from jax_kv.attention.visibility import Visibility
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


class _QueryInputs(NamedTuple):
    """What the pass reads for each query."""

    query: Array  # [N, H, D]
    d_out: Array  # [N, H, D]


class _Sums(NamedTuple):
    """Each query's sums over its keys, float32 `[K, G, T, 1]`. A key's weight is `exp(logit - row_max)`."""

    row_max: Array
    row_sum: Array  # Of the weights.
    weighted: Array  # Of each weight times its probability's cotangent.


class _Slice(NamedTuple):
    """A slice of packed tokens, shifted back to stay within the array. The tokens asked for are `live`."""

    begin: Array
    live: Array  # bool [size]

    @classmethod
    def of(cls, first: Array, stop: Array, size: int, total: int) -> "_Slice":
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


class _Tile(NamedTuple):
    """A block of queries against a block of keys."""

    query: Array  # [K, G, T, D]
    d_out: Array  # [K, G, T, D]
    keys: Array  # [K, S, D]
    values: Array  # [K, S, D]
    row: Array
    distance: Array  # int32 [T, S]
    seen: Array  # bool [T, S]

    def products(self) -> Array:
        return _einsum("kgtd,ksd->kgts", self.query, self.keys)

    def logits(self, products: Array, scoring: Scoring) -> Array:
        """They are -inf for the keys that a query does not see."""
        slopes = None if scoring.slopes is None else scoring.slopes[self.row].reshape(len(products), -1, 1, 1)
        logits = scoring.logits(products, self.distance[None, None], slopes)
        return jnp.where(self.seen[None, None], logits, -jnp.inf)

    def d_probabilities(self) -> Array:
        return _einsum("kgtd,ksd->kgts", self.d_out, self.values)


def compute_gradients(
    query: Array, keys: Array, values: Array, d_out: Array, visibility: Visibility, scoring: Scoring
) -> Gradients:
    """The tokens are `[N, heads, D]`, and `visibility` gives each sequence's offsets in them."""
    assert visibility.start is not None
    queries = _QueryInputs(query, d_out)
    primals = Gradients(query, keys, values, scoring)
    sums = jax.tree.map(lambda array: jnp.zeros_like(array, jnp.float32), primals)
    lengths = jnp.maximum(visibility.query_counts, visibility.end - visibility.start)
    waiting = lengths > 0
    for above, size in _TILES:
        if above < max(len(query), len(keys)):
            chosen = waiting & (lengths > above)
            waiting = waiting & (lengths <= above)
            sums = _add_sequences(sums, chosen, size, queries, keys, values, visibility, scoring)
    return jax.tree.map(lambda total, primal: total.astype(primal.dtype), sums, primals)


def _add_sequences(
    sums: Gradients,
    chosen: Array,
    size: int,
    queries: _QueryInputs,
    keys: Array,
    values: Array,
    visibility: Visibility,
    scoring: Scoring,
) -> Gradients:
    """Adds the gradients of the `chosen` sequences, bool `[B]`, in tiles of `size` queries and keys."""
    total, heads, dim = queries.query.shape
    total_keys, kv_heads, _ = keys.shape
    block_q = min(size, total)
    block_k = min(size, total_keys)
    blocks = jnp.where(chosen, -(-visibility.query_counts // block_q), 0)
    rows, ranks = ragged.end_to_end(blocks, total // block_q + len(blocks))

    def add_query_block(index: Array, sums: Gradients) -> Gradients:
        assert visibility.packed_at is not None
        row = rows[index]
        first = ranks[index] * block_q
        offset = visibility.packed_at[row]
        block = _Slice.of(offset + first, offset + visibility.query_counts[row], block_q, total)
        grouped = _QueryInputs(*(x.reshape(kv_heads, -1, *x.shape[1:]) for x in map(block.read, queries)))
        positions = visibility.first_position(row) + block.tokens - offset
        low, high = visibility.key_range(row, first, first + block_q)

        def read_tile(nth: Array) -> tuple[_Slice, _Tile]:
            key_block = _Slice.of(low + nth * block_k, high, block_k, total_keys)
            distance = positions[:, None] - key_block.tokens[None]
            seen = block.live[:, None] & key_block.live[None] & visibility.window.covers(distance)
            tile = _Tile(*grouped, key_block.read(keys), key_block.read(values), row, distance, seen)
            return key_block, tile

        def sum_tile(nth: Array, softmax: _Sums) -> _Sums:
            _, tile = read_tile(nth)
            return _extend_softmax(softmax, tile, scoring)

        tiles = -((low - high) // block_k)
        zeros = jnp.zeros_like(grouped.query[..., :1], jnp.float32)
        softmax = lax.fori_loop(jnp.int32(0), tiles, sum_tile, _Sums(zeros + FLOOR, zeros, zeros))

        def add_tile(nth: Array, sums: Gradients) -> Gradients:
            key_block, tile = read_tile(nth)
            new = _differentiate(softmax, scoring, tile)
            return Gradients(
                sums.query + new.query,
                key_block.add(sums.keys, new.keys),
                key_block.add(sums.values, new.values),
                jax.tree.map(jnp.add, sums.scoring, new.scoring),
            )

        own = sums._replace(query=jnp.zeros_like(grouped.query, jnp.float32))
        own = lax.fori_loop(jnp.int32(0), tiles, add_tile, own)
        return own._replace(query=block.add(sums.query, own.query.reshape(heads, block_q, dim)))

    return lax.fori_loop(jnp.int32(0), blocks.sum(dtype=jnp.int32), add_query_block, sums)


def _extend_softmax(softmax: _Sums, tile: _Tile, scoring: Scoring) -> _Sums:
    """One step of the online softmax."""
    logits = tile.logits(tile.products(), scoring)
    row_max = jnp.maximum(softmax.row_max, logits.max(-1, keepdims=True))
    decay = jnp.exp(softmax.row_max - row_max)
    weights = jnp.exp(logits - row_max)
    return _Sums(
        row_max,
        softmax.row_sum * decay + weights.sum(-1, keepdims=True),
        softmax.weighted * decay + (weights * tile.d_probabilities()).sum(-1, keepdims=True),
    )


def _differentiate(softmax: _Sums, scoring: Scoring, tile: _Tile) -> Gradients:
    """One tile's share of the gradients."""
    logits, from_logits = jax.vjp(tile.logits, tile.products(), scoring)
    row_sum = jnp.where(softmax.row_sum == 0, 1, softmax.row_sum)  # A query may see no key.
    probabilities = jnp.exp(logits - softmax.row_max) * (1 / row_sum)
    d_logits = probabilities * (tile.d_probabilities() - softmax.weighted / row_sum)
    d_products, d_scoring = from_logits(d_logits)
    d_products = d_products.astype(tile.query.dtype)
    return Gradients(
        _einsum("kgts,ksd->kgtd", d_products, tile.keys),
        _einsum("kgts,kgtd->ksd", d_products, tile.query),
        _einsum("kgts,kgtd->ksd", probabilities.astype(tile.query.dtype), tile.d_out),
        d_scoring,
    )
