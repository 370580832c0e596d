"""Operations on whole rows, over all layers. A traced argument that is wrong flags its row."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv import checks
from jax_kv.cache import addressing, admission, entries, pages, storage
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.last_step import LastStep
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import CacheMetadata, LayerMetadata, State
from jax_kv.derivatives import Tree


def reset(spec: Spec, metadata: CacheMetadata, rows: Array) -> CacheMetadata:
    metadata = shorten(spec, metadata, jnp.where(rows[:, None], 0, metadata.lengths))
    return metadata._replace(
        overflowed=metadata.overflowed & ~rows[:, None], rotated=metadata.rotated & ~rows
    )


def resume(spec: Spec, metadata: CacheMetadata, rows: Array) -> CacheMetadata:
    """Clears the rows' flags. Layers that took a step's tokens before another layer refused drop them."""
    lengths = metadata.lengths
    flags = metadata.overflowed
    refused_at = jnp.where(flags, lengths, admission.LONGEST_ROW).min(1, keepdims=True)
    lengths = jnp.where(rows[:, None] & ~flags, jnp.minimum(lengths, refused_at), lengths)
    return shorten(spec, metadata, lengths)._replace(overflowed=flags & ~rows[:, None])


def rewind(spec: Spec, metadata: CacheMetadata, n: Array) -> CacheMetadata:
    lengths = jnp.maximum(metadata.lengths - jnp.where(metadata.frozen | (n < 0), 0, n)[:, None], 0)
    return shorten(spec, metadata, lengths)._replace(overflowed=flagged(metadata, n < 0))


def rewind_to_append(spec: Spec, metadata: CacheMetadata, step: tuple[Array, Chunk, Array]) -> CacheMetadata:
    """Rewinds by `n` the rows that can then take the `chunk` under the `window`, and flags the others."""
    n, chunk, window = step

    def refuse(n: Array) -> Array:
        """`n`, with -1 in the rows that would be refused after this rewind."""
        rewound = rewind(spec, metadata, n)
        last = rewound.of_layer(spec.layers - 1)
        wanted = jnp.where(rewound.frozen, 0, chunk.counts)
        _, counts, _ = admission.extend_layer(spec, last, wanted, chunk, window, chunk.valid)
        return jnp.where(counts < wanted, -1, n)

    checked = refuse(n)
    if spec.page_size:  # A refused row keeps its pages, which may leave too few for another row.
        _, checked = lax.while_loop(
            lambda ns: (ns[0] != ns[1]).any(), lambda ns: (ns[1], refuse(ns[1])), (n, checked)
        )
    return rewind(spec, metadata, checked)


def flagged(metadata: CacheMetadata, rows: Array) -> Array:
    """`overflowed`, set for `rows`. A frozen row keeps its flags, which tell `resume` which layer refused."""
    return metadata.overflowed | (rows & ~metadata.frozen)[:, None]


def steps_back(lengths: Array, positions: Array, chunk: Chunk) -> Array:
    """How far to rewind each row so that its real tokens get these positions; negative if they cannot."""
    starts = positions - chunk.depths  # All of a row's tokens must give the same start.
    start = chunk.row_max(starts)
    lowest = -chunk.row_max(-starts)
    return jnp.where(chunk.counts > 0, jnp.where((start == lowest) & (start >= 0), lengths - start, -1), 0)


def shorten(spec: Spec, metadata: CacheMetadata, lengths: Array) -> CacheMetadata:
    """Cuts the rows to `lengths` `[B, L]`, and frees the pages that no layer needs."""
    oldest = metadata.oldest
    pool = metadata.pool
    if oldest is not None:
        oldest = jnp.minimum(oldest, lengths)
    if pool is not None:
        pool = pages.trim(pool, lengths.max(1), spec.slots)
    last_step = LastStep.of(metadata.last_step).shortened(metadata.lengths, lengths.max(1)).joined()
    return metadata._replace(lengths=lengths, oldest=oldest, pool=pool, last_step=last_step)


def take(spec: Spec, metadata: CacheMetadata, indices: Array) -> CacheMetadata:
    """The metadata of the rows at `indices`. Paged rows share pages; unpaged rows need `select` too."""
    exists = ((indices >= 0) & (indices < len(metadata.lengths)))[:, None]
    taken = select(metadata._replace(pool=None), indices)
    pool = metadata.pool
    if pool is not None:
        pool = pool._replace(table=select(pool.table, indices))  # Shortening counts the references afresh.
    taken = taken._replace(overflowed=taken.overflowed | ~exists, pool=pool)
    return shorten(spec, taken, jnp.where(exists, taken.lengths, 0))


def select(arrays: Tree, indices: Array) -> Tree:
    """These rows of each array."""
    return jax.tree.map(lambda array: jnp.take(array, indices, axis=0, mode="clip"), arrays)


def read(spec: Spec, state: State, layer: Array) -> tuple[Array, Array]:
    """As `KVCache.read`. A traced layer that does not exist gives NaN, and so does a scrambled pool."""
    metadata = state.metadata.of_layer(layer)
    positions = addressing.counting_from(oldest_of(metadata), spec.capacity)
    live = (positions < metadata.lengths[:, None])[..., None, None]
    exists = spec.has_layer(layer)
    if metadata.pool is not None:
        exists &= ~metadata.pool.scrambled
    offsets = distinct_offsets(spec, state)
    if offsets is not None:
        offsets = lax.dynamic_index_in_dim(offsets, layer, axis=1)
    rows = jnp.arange(len(positions), dtype=jnp.int32)[:, None]
    tokens = entries.unpack(spec, gather_entries(spec, state, rows, layer, positions), offsets)
    return jax.tree.map(lambda part: checks.fill_nan(jnp.where(live, part, 0), ~exists), tokens)


def oldest_of(metadata: CacheMetadata | LayerMetadata) -> Array:
    """Each row's first live position, which is 0 unless a ring has evicted tokens."""
    return jnp.zeros_like(metadata.lengths) if metadata.oldest is None else metadata.oldest


def gather_entries(spec: Spec, state: State, rows: Array, layers: Array, positions: Array) -> Encoded:
    """The entries at these `positions`, without the copies of heads. The other indices broadcast to them."""
    places = addressing.locate(state.metadata.table, rows, positions, spec.slots)
    tokens = storage.gather(spec, state.storage, layers, places)
    return jax.tree.map(lambda array: lax.slice_in_dim(array, 0, None, spec.head_copies, axis=-2), tokens)


def distinct_offsets(spec: Spec, state: State) -> Array | None:
    """The key offsets `[B, L, K, D]`, without the copies of heads."""
    if state.key_offsets is None:
        return None
    return lax.slice_in_dim(state.key_offsets, 0, None, spec.head_copies, axis=2)
