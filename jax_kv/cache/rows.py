"""Operations on whole rows, over all layers. A traced argument that is wrong flags its row."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache import addressing, append, entries, pages, storage
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.formats import Encoded
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import CacheMetadata, State


def reset(spec: Spec, metadata: CacheMetadata, rows: Array) -> CacheMetadata:
    metadata = shorten(spec, metadata, jnp.where(rows, 0, metadata.lengths))
    return metadata._replace(overflowed=metadata.overflowed & ~rows[None])


def resume(spec: Spec, metadata: CacheMetadata, rows: Array) -> CacheMetadata:
    """Clears the rows' flags. Layers that took a step's tokens before another layer refused drop them."""
    refused_at = jnp.where(metadata.overflowed, metadata.lengths, 0).max(0, keepdims=True)
    lengths = jnp.where(rows & metadata.frozen, jnp.minimum(metadata.lengths, refused_at), metadata.lengths)
    return shorten(spec, metadata, lengths)._replace(overflowed=metadata.overflowed & ~rows[None])


def rewind(spec: Spec, metadata: CacheMetadata, n: Array) -> CacheMetadata:
    lengths = jnp.maximum(metadata.lengths - jnp.where(metadata.frozen | (n < 0), 0, n)[None], 0)
    return shorten(spec, metadata, lengths)._replace(overflowed=flagged(metadata, n < 0))


def rewind_to_append(spec: Spec, metadata: CacheMetadata, step: tuple[Array, Chunk, Array]) -> CacheMetadata:
    """Rewinds by `n` the rows that can then take the `chunk` under the `window`, and flags the others."""
    n, chunk, window = step

    def refuse(n: Array) -> Array:
        """`n`, with -1 in the rows that would be refused after this rewind."""
        rewound = rewind(spec, metadata, n)
        last, wanted = rewound.of_layer(spec.layers - 1), jnp.where(rewound.frozen, 0, chunk.counts)
        plan = append.plan(spec, last, wanted, chunk, window, chunk.valid)
        return jnp.where(plan.counts < wanted, -1, n)

    checked = refuse(n)
    if spec.page_size:  # A refused row keeps its pages, which may leave too few for another row.
        _, checked = lax.while_loop(
            lambda ns: (ns[0] != ns[1]).any(), lambda ns: (ns[1], refuse(ns[1])), (n, checked)
        )
    return rewind(spec, metadata, checked)


def flagged(metadata: CacheMetadata, rows: Array) -> Array:
    """`overflowed`, set for `rows`. A frozen row keeps its flags, which tell `resume` which layer refused."""
    return metadata.overflowed | (rows & ~metadata.frozen)[None]


def steps_back(lengths: Array, positions: Array, chunk: Chunk) -> Array:
    """How far to rewind each row so that its real tokens get these positions; negative if they cannot."""
    starts = positions - chunk.depths  # All of a row's tokens must give the same start.
    start, lowest = chunk.row_max(starts), -chunk.row_max(-starts)
    return jnp.where(chunk.counts > 0, jnp.where((start == lowest) & (start >= 0), lengths - start, -1), 0)


def shorten(spec: Spec, metadata: CacheMetadata, lengths: Array) -> CacheMetadata:
    """Cuts the rows to `lengths` `[L, B]`, and frees the pages that no layer needs."""
    oldest, pool = metadata.oldest, metadata.pool
    if oldest is not None:
        oldest = jnp.minimum(oldest, lengths)
    if pool is not None:
        pool = pages.trim(pool, lengths.max(0), spec.slots)
    return CacheMetadata(lengths, metadata.overflowed, oldest, pool)


def take(spec: Spec, metadata: CacheMetadata, indices: Array) -> CacheMetadata:
    """The metadata of the rows at `indices`. Paged rows share pages; unpaged rows need `take_storage`."""
    lengths, overflowed, oldest, pool = metadata
    valid = (indices >= 0) & (indices < lengths.shape[1])

    def select(array: Array) -> Array:
        return jnp.take(array, indices, axis=1, mode="clip")

    if pool is not None:
        # Shortening counts the references afresh.
        pool = pool._replace(table=jnp.take(pool.table, indices, axis=0, mode="clip"))
    metadata = CacheMetadata(
        select(lengths), select(overflowed) | ~valid[None], jax.tree.map(select, oldest), pool
    )
    return shorten(spec, metadata, jnp.where(valid, metadata.lengths, 0))


def take_storage(stored: Encoded, indices: Array) -> Encoded:
    return jax.tree.map(lambda array: jnp.take(array, indices, axis=0, mode="clip"), stored)


def take_offsets(offsets: Array, indices: Array) -> Array:
    return jnp.take(offsets, indices, axis=1, mode="clip")


def put(spec: Spec, state: State, indices: Array, other_spec: Spec, other: State) -> tuple[State, Array]:
    """Returns the state, and which rows of `other` were refused. A row is put in all layers or none."""
    metadata, theirs = state.metadata, other.metadata
    batch = metadata.lengths.shape[1]
    in_range, indices = (indices >= 0) & (indices < batch), indices.clip(0, batch - 1)
    zeros, sources = jnp.zeros(batch, jnp.int32), jnp.arange(len(indices), dtype=jnp.int32)
    # For each row of this cache: how often `indices` names it, and the row of `other` that it is to take.
    named = zeros.at[indices].add(in_range.astype(jnp.int32))
    source = zeros.at[indices].max(jnp.where(in_range, sources, 0))

    first = oldest_of(theirs)
    if spec.ring:
        first = jnp.maximum(first, theirs.lengths - spec.capacity)
    fits = ((first == 0) & (theirs.lengths <= spec.capacity)).all(0) | spec.ring
    lengths, served, pool = theirs.lengths[:, source], (named == 1) & fits[source], metadata.pool
    if pool is not None:
        rows = jnp.sort(jnp.where(in_range, indices, batch))
        pool, served = pages.replace(pool, rows, served, lengths.max(0), spec.slots)
    metadata = CacheMetadata(
        jnp.where(served, lengths, metadata.lengths),
        jnp.where(served, theirs.overflowed[:, source], flagged(metadata, named > 0)),
        None if metadata.oldest is None else jnp.where(served, first[:, source], metadata.oldest),
        pool,
    )

    copied = in_range & served[indices]  # For each row of `other`.
    layers = jnp.arange(spec.layers, dtype=jnp.int32)[:, None, None]
    positions = addressing.counting_from(first, min(spec.capacity, other_spec.capacity))
    tokens, offsets = _converted(
        spec,
        other_spec,
        _tokens(other_spec, other.storage, layers, theirs, positions),
        _offsets(other_spec, other),
    )
    tokens, offsets = jax.tree.map(
        lambda array: jnp.repeat(array, spec.head_copies, axis=-2), (tokens, offsets)
    )
    places = addressing.locate(metadata.table, indices[:, None], positions, spec.slots)
    where = copied[None, :, None] & (positions < theirs.lengths[..., None])
    if state.key_offsets is not None:
        offsets = state.key_offsets.at[:, jnp.where(copied, indices, batch)].set(
            offsets[:, :, 0], mode="drop"
        )
    return State(storage.scatter(state.storage, layers, places, tokens, where), metadata, offsets), ~copied


def _converted(
    spec: Spec, other_spec: Spec, tokens: Encoded, offsets: Array | None
) -> tuple[Encoded, Array | None]:
    """Entries `[L, B, T, ...]` and key offsets `[L, B, 1, K, D]`, from `other_spec`'s format to `spec`'s."""
    if (spec.dtype, spec.quantize) == (other_spec.dtype, other_spec.quantize):
        if offsets is not None:  # The two caches may pad a head differently.
            offsets = entries.as_offsets(spec, offsets[..., : spec.head_dim])
        return entries.assemble(spec, entries.parts_of(other_spec, tokens)), offsets
    key, value = entries.unpack(other_spec, tokens, offsets)
    offsets = entries.as_offsets(spec, key[:, :, :1].astype(spec.dtype)) if spec.quantize else None
    return entries.pack(spec, key, value, offsets), offsets


def read(spec: Spec, state: State, layer: Array) -> tuple[Array, Array]:
    """As `KVCache.read`. A traced layer that does not exist gives NaN."""
    metadata = state.metadata.of_layer(layer)
    positions = addressing.counting_from(oldest_of(metadata), spec.capacity)
    live = (positions < metadata.lengths[:, None])[..., None, None]
    exists = (layer >= 0) & (layer < spec.layers)
    offsets = _offsets(spec, state)
    if offsets is not None:
        offsets = lax.dynamic_index_in_dim(offsets, layer, keepdims=False)
    tokens = entries.unpack(spec, _tokens(spec, state.storage, layer, metadata, positions), offsets)
    return jax.tree.map(lambda part: jnp.where(exists, jnp.where(live, part, 0), jnp.nan), tokens)


def oldest_of(metadata: CacheMetadata) -> Array:
    """Each row's first live position, which is 0 unless a ring has evicted tokens."""
    return jnp.zeros_like(metadata.lengths) if metadata.oldest is None else metadata.oldest


def _tokens(spec: Spec, stored: Encoded, layers: Array, metadata: CacheMetadata, positions: Array) -> Encoded:
    """The entries at each row's `positions`, without the copies of heads."""
    rows = jnp.arange(metadata.lengths.shape[-1], dtype=jnp.int32)[:, None]
    places = addressing.locate(metadata.table, rows, positions, spec.slots)
    tokens = storage.gather(spec, stored, layers, places)
    return jax.tree.map(lambda array: lax.slice_in_dim(array, 0, None, spec.head_copies, axis=-2), tokens)


def _offsets(spec: Spec, state: State) -> Array | None:
    """The key offsets as `[L, B, 1, K, D]`, to broadcast over tokens, without the copies of heads."""
    if state.key_offsets is None:
        return None
    return lax.slice_in_dim(state.key_offsets, 0, None, spec.head_copies, axis=2)[:, :, None]
