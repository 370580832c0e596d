"""Copying the rows of one cache over rows of another, with work and memory that follow their tokens."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jax_kv import derivatives
from jax_kv.cache import addressing, entries, pages, ragged, rows, storage
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import CacheMetadata, State

_BLOCK_NUMBERS = 1 << 20  # So many numbers are copied at a time.


def put(spec: Spec, state: State, indices: Array, other_spec: Spec, other: State) -> tuple[State, Array]:
    """Returns the state, and which rows of `other` were refused. A row is put in all layers or none."""
    first = rows.oldest_of(other.metadata)
    if spec.ring:
        first = jnp.maximum(first, other.metadata.lengths - spec.capacity)
    metadata, copied = _admit(spec, state.metadata, indices, other.metadata, first)
    offsets = _new_offsets(spec, other_spec, other, first)
    counts = jnp.where(copied[:, None], other.metadata.lengths - first, 0)  # [rows of other, L]

    # The rows lie end to end, each as long as its longest layer, and a block takes some of those tokens.
    spans = counts.max(1)
    starts = ragged.sum_before(spans)
    most_tokens = len(indices) * min(spec.capacity, other_spec.capacity)
    size = _block_size(spec, most_tokens)
    layers = jnp.arange(spec.layers, dtype=jnp.int32)[None]

    def copy_block(nth: Array, stored: Encoded) -> Encoded:
        source, ranks = ragged.owners(starts - nth * size, spans, size)
        positions = first[source] + ranks[:, None]
        tokens = rows.gather_entries(other_spec, other, source[:, None], layers, positions)
        both_offsets = rows.select((rows.distinct_offsets(other_spec, other), offsets), source)
        tokens = _convert(spec, other_spec, tokens, *both_offsets)
        tokens = jax.tree.map(lambda array: jnp.repeat(array, spec.head_copies, axis=-2), tokens)
        places = addressing.locate(metadata.table, indices[source][:, None], positions, spec.slots)
        live = (ranks[:, None] >= 0) & (ranks[:, None] < counts[source])
        return storage.scatter(stored, layers, places, tokens, live)

    # Outside the loop, the first block gives it a carry that varies over a caller's mesh axes as the rest do.
    stored = copy_block(jnp.int32(0), state.storage)
    if size < most_tokens:
        blocks = _for_every_member(addressing.pages_for(spans.sum(dtype=jnp.int32), size))
        stored = lax.fori_loop(jnp.int32(1), blocks, copy_block, stored)
    if jnp.issubdtype(stored.data.dtype, jnp.floating):
        stored = derivatives.forbid_if_used(stored, "put has none in reverse mode", forward=True)
    key_offsets = state.key_offsets
    if key_offsets is not None and offsets is not None:
        targets = jnp.where(copied, indices, len(key_offsets))
        key_offsets = key_offsets.at[targets].set(jnp.repeat(offsets, spec.head_copies, axis=2), mode="drop")
    return State(stored, metadata, key_offsets), ~copied


@custom_vmap
def _for_every_member(count: Array) -> Array:
    """The same count, or under `vmap` the largest. With unequal counts a loop copies its carry."""
    return count


_for_every_member.def_vmap(lambda _, __, counts: (_for_every_member(counts.max()), False))


def _admit(
    spec: Spec, metadata: CacheMetadata, indices: Array, theirs: CacheMetadata, first: Array
) -> tuple[CacheMetadata, Array]:
    """The metadata with the rows that fit, from their positions `first` on, and which rows those are."""
    batch = len(metadata.lengths)
    in_range = (indices >= 0) & (indices < batch)
    indices = indices.clip(0, batch - 1)
    # For each row of this cache: how often `indices` names it, and the row of the other that it is to take.
    zeros = jnp.zeros(batch, jnp.int32)
    named = zeros.at[indices].add(in_range.astype(jnp.int32))
    source = zeros.at[indices].max(jnp.where(in_range, jnp.arange(len(indices), dtype=jnp.int32), 0))

    fits = ((first == 0) & (theirs.lengths <= spec.capacity)).all(1) | spec.ring
    if theirs.pool is not None:
        fits &= ~theirs.pool.scrambled
    served = (named == 1) & fits[source]
    new = rows.select(theirs._replace(oldest=first if spec.ring else None, pool=None), source)
    pool = metadata.pool
    if pool is not None:
        in_order = jnp.sort(jnp.where(in_range, indices, batch))
        pool, served = pages.replace(pool, in_order, served, new.lengths.max(1), spec.slots)
    old = metadata._replace(overflowed=rows.flagged(metadata, named > 0), pool=None)
    after = jax.tree.map(
        lambda new, old: jnp.where(served.reshape(-1, *[1] * (old.ndim - 1)), new, old), new, old
    )
    return after._replace(pool=pool), in_range & served[indices]


def _block_size(spec: Spec, most_tokens: int) -> int:
    numbers_a_token = spec.layers * spec.planes * spec.stored_heads * spec.stored_dim
    return min(max(_BLOCK_NUMBERS // numbers_a_token, 1), most_tokens)


def _same_format(spec: Spec, other_spec: Spec) -> bool:
    return (spec.dtype, spec.quantize) == (other_spec.dtype, other_spec.quantize)


def _new_offsets(spec: Spec, other_spec: Spec, other: State, first: Array) -> Array | None:
    """The key offsets `[B, L, K, D]` that the other's rows are to have in this cache."""
    if not spec.quantize:
        return None
    offsets = rows.distinct_offsets(other_spec, other)
    if offsets is not None and _same_format(spec, other_spec):
        return entries.as_offsets(spec, offsets[..., : spec.head_dim])  # The two may pad a head differently.
    each_row, layers = jnp.indices(first.shape, jnp.int32, sparse=True)
    keys, _ = entries.unpack(
        other_spec, rows.gather_entries(other_spec, other, each_row, layers, first), offsets
    )
    return entries.as_offsets(spec, keys.astype(spec.dtype))


def _convert(
    spec: Spec, other_spec: Spec, tokens: Encoded, old_offsets: Array | None, offsets: Array | None
) -> Encoded:
    """Entries of the other cache, in this cache's format."""
    if _same_format(spec, other_spec):
        return entries.assemble(spec, entries.parts_of(other_spec, tokens))
    return entries.pack(spec, *entries.unpack(other_spec, tokens, old_offsets), offsets)
