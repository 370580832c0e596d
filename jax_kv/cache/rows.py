"""Operations on whole rows, over all layers. A traced argument that is wrong flags its row."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike

from jax_kv import checks, derivatives
from jax_kv.cache import admission, pages, quantize, ragged, storage
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import CacheMetadata, LastStep, State
from jax_kv.derivatives import Tree

_PUT_BLOCK_NUMBERS = 1 << 20  # `put` copies so many numbers at a time.


def reset(spec: Spec, metadata: CacheMetadata, rows: Array) -> CacheMetadata:
    """Empties the marked rows, and clears their flags."""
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
    """Forgets each row's last `n` tokens. A frozen row keeps them, and a negative `n` flags its row."""
    dropped = jnp.where(metadata.frozen | (n < 0), 0, n)
    return shorten(spec, metadata.flag(n < 0), jnp.maximum(metadata.lengths - dropped[:, None], 0))


def rewind_to_append(
    spec: Spec, metadata: CacheMetadata, step: tuple[Array, Chunk, ArrayLike]
) -> CacheMetadata:
    """Rewinds by `n` the rows that can then take the `chunk` under the `window`, and flags the others."""
    n, chunk, window = step

    def refuse(n: Array) -> Array:
        """`n`, with -1 in the rows that would be refused after this rewind."""
        rewound = rewind(spec, metadata, n)
        last = rewound.of_layer(spec.layers - 1)
        wanted = jnp.where(rewound.frozen, 0, chunk.counts)
        _, counts, _ = admission.extend_layer(spec, last, wanted, chunk, jnp.asarray(window), chunk.valid)
        return jnp.where(counts < wanted, -1, n)

    def unsettled(rounds: tuple[Array, Array]) -> Array:
        return (rounds[0] != rounds[1]).any()

    allowed = refuse(n)
    if spec.page_size:  # A refused row keeps its pages, which may leave too few for another row.
        _, allowed = lax.while_loop(unsettled, lambda rounds: (rounds[1], refuse(rounds[1])), (n, allowed))
    return rewind(spec, metadata, allowed)


def shorten(spec: Spec, metadata: CacheMetadata, lengths: Array) -> CacheMetadata:
    """Cuts the rows to `lengths` `[B, L]`, and frees the pages that no layer needs."""
    oldest = metadata.oldest
    pool = metadata.pool
    if oldest is not None:
        oldest = jnp.minimum(oldest, lengths)
    if pool is not None:
        pool = pages.trim(pool, lengths.max(1), spec.slots)
    last_step = LastStep.of(metadata.last_step).shorten(metadata.lengths, lengths.max(1)).to_array()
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
    exists = spec.has_layer(layer)
    layer = layer.clip(0, spec.layers - 1)
    held = state.metadata.of_layer(layer)
    if held.pool is not None:
        exists &= ~held.pool.scrambled
    first = jnp.zeros_like(held.lengths) if held.oldest is None else held.oldest
    positions = pages.count_from(first, spec.capacity)
    live = (positions < held.lengths[:, None])[..., None, None]
    rows = jnp.arange(len(positions), dtype=jnp.int32)[:, None]
    tokens = quantize.decode_entries(spec, storage.read_entries(spec, state, rows, layer, positions))
    return jax.tree.map(lambda part: checks.fill_nan(jnp.where(live, part, 0), ~exists), tokens)


def put(spec: Spec, state: State, indices: Array, other_spec: Spec, other: State) -> tuple[State, Array]:
    """Copies the rows of `other` over these rows, with work and memory that follow their tokens.

    Returns the state, and which rows of `other` were refused. A row is put in all layers or none.
    """
    first = other.metadata.first_live
    if spec.ring:
        first = jnp.maximum(first, other.metadata.lengths - spec.capacity)
    metadata, copied = _admit_rows(spec, state.metadata, indices, other.metadata, first)
    counts = jnp.where(copied[:, None], other.metadata.lengths - first, 0)  # [rows of other, L]
    batch = len(metadata.lengths)
    layers = jnp.arange(spec.layers, dtype=jnp.int32)[None]

    def read_parts(rows: Array, positions: Array) -> list[Encoded]:
        entries = storage.read_entries(other_spec, other, rows[:, None], layers, positions)
        return quantize.split_entries(other_spec, entries)

    stored = state.storage
    if spec.quantize:
        first_keys = read_parts(jnp.arange(len(indices), dtype=jnp.int32), first)[0]
        begun = jnp.where(copied, indices, batch)
        stored = quantize.begin_rows(spec, other_spec.number_format, stored, begun, first_keys)

    # The rows lie end to end, each as long as its longest layer, and a block takes some of those tokens.
    spans = counts.max(1)
    starts = ragged.sum_before(spans)
    most_tokens = len(indices) * min(spec.capacity, other_spec.capacity)
    numbers_a_token = spec.layers * spec.planes * spec.stored_heads * spec.stored_dim
    size = min(max(_PUT_BLOCK_NUMBERS // numbers_a_token, 1), most_tokens)

    def copy_block(nth: Array, stored: Encoded) -> Encoded:
        sources, ranks = ragged.owners(starts - nth * size, spans, size)
        targets = indices[sources].clip(0, batch - 1)[:, None]
        positions = first[sources] + ranks[:, None]
        parts = read_parts(sources, positions)
        parts = jax.tree.map(lambda array: jnp.repeat(array, spec.head_copies, axis=-2), parts)
        entries = quantize.convert(spec, other_spec.number_format, parts, stored.narrow(layers, targets))
        places = pages.locate(metadata.table, targets, positions, spec.slots)
        live = (ranks[:, None] >= 0) & (ranks[:, None] < counts[sources])
        return storage.scatter(stored, layers, places, entries, live)

    # Outside the loop, the first block gives it a carry that varies over a caller's mesh axes as the rest do.
    stored = copy_block(jnp.int32(0), stored)
    if size < most_tokens:
        blocks = _max_over_vmap(pages.pages_for(spans.sum(dtype=jnp.int32), size))
        stored = lax.fori_loop(jnp.int32(1), blocks, copy_block, stored)
    if jnp.issubdtype(stored.data.dtype, jnp.floating):
        stored = derivatives.forbid_if_used(stored, "put has none in reverse mode", forward=True)
    return State(stored, metadata), ~copied


def _admit_rows(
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
    new = select(theirs._replace(oldest=first if spec.ring else None, pool=None), source)
    pool = metadata.pool
    if pool is not None:
        in_order = jnp.sort(jnp.where(in_range, indices, batch))
        pool, served = pages.replace(pool, in_order, served, new.lengths.max(1), spec.slots)
    old = metadata.flag(named > 0)._replace(pool=None)

    def choose(new: Array, old: Array) -> Array:
        return jnp.where(served.reshape(-1, *[1] * (old.ndim - 1)), new, old)

    return jax.tree.map(choose, new, old)._replace(pool=pool), in_range & served[indices]


@custom_vmap
def _max_over_vmap(count: Array) -> Array:
    """The same count, or under `vmap` the largest. With unequal counts a loop copies its carry."""
    return count


_max_over_vmap.def_vmap(lambda _, __, counts: (_max_over_vmap(counts.max()), False))
