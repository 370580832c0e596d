"""Appending to one layer: deciding which rows have room, then writing their tokens."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache import addressing, entries, last_step, pages, storage
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.formats import Encoded
from jax_kv.cache.last_step import LastStep
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import CacheMetadata, LayerMetadata, State

LONGEST_ROW = 2**30 - 1  # A ring counts up to this many tokens, so that positions cannot overflow int32.


class Plan(NamedTuple):
    """One layer's metadata after an append, and what has to be written."""

    after: LayerMetadata
    counts: Array  # int32 [B]: the tokens taken, 0 for a row that was refused
    copies: pages.PageCopies | None
    refused: Array | None = None  # int32 [B]: the tokens that were refused, if the layers are stacked

    @property
    def lengths_before(self) -> Array:
        return self.after.lengths - self.counts


def append(spec: Spec, state: State, layer: Array, chunk: Chunk, key: Array, value: Array | None) -> State:
    """Stores the chunk's real tokens in the rows that have room, and flags the others."""
    # There are no queries, so a window of 1 is passed: it never reaches a key that a ring has evicted.
    layer, planned = admit(spec, state.metadata, layer, chunk, jnp.int32(1), chunk.valid)
    new, offsets = encoded(spec, state.key_offsets, layer, planned.lengths_before, chunk, key, value)
    stored = write(spec, state.storage, layer, planned, chunk, new)
    return State(stored, commit(spec, state.metadata, layer, planned, chunk), offsets)


def commit(spec: Spec, metadata: CacheMetadata, layer: Array, plan: Plan, chunk: Chunk) -> CacheMetadata:
    """The metadata of all layers, after the chunk was appended to one."""
    metadata = metadata.with_layer(layer, plan.after)
    if plan.refused is not None:
        flags = must_stay(metadata.lengths, plan.after.lengths[:, None], plan.refused[:, None])
        metadata = metadata._replace(overflowed=metadata.overflowed | flags)
    if (form := last_step.form_of(spec, chunk)) is None:
        return metadata
    record = LastStep.of_write(form, plan.lengths_before, plan.after.lengths, last_step.count_unpadded(chunk))
    return metadata._replace(
        last_step=jnp.where(metadata.frozen[:, None], metadata.last_step, record.joined())
    )


def must_stay(lengths: Array, start: Array, refused: Array) -> Array:
    """The layers to flag when one refuses a step of `refused` tokens that began at the length `start`.

    `resume` cuts the other layers to the shortest that is flagged. So this leaves out the layers that have
    taken that very step, and those that are shorter anyway. Elementwise, since a GPU kernel calls this too.
    """
    return (refused > 0) & (lengths >= start) & (lengths != start + refused)


def admit(
    spec: Spec, metadata: CacheMetadata, layer: Array, chunk: Chunk, window: Array | None, valid: Array
) -> tuple[Array, Plan]:
    """The layer, clamped into range, and its plan. Frozen rows take nothing."""
    counts = jnp.where(metadata.frozen, 0, chunk.counts)
    valid &= (layer >= 0) & (layer < spec.layers)
    layer = layer.clip(0, spec.layers - 1)
    return layer, plan(spec, metadata.of_layer(layer), counts, chunk, window, valid)


def admit_queries(
    spec: Spec,
    metadata: CacheMetadata,
    layer: Array,
    chunk: Chunk,
    window: Array | None,
    valid: Array,
    mid_step: bool,
) -> tuple[CacheMetadata, Array]:
    """For a call that only reads: the metadata with its refusals, and each row's admitted queries.

    With `mid_step`, a row may be refused after some layers have stored the chunk and before the others have.
    """
    # Joined layer by layer, since a reduction over the last axis would be a GPU launch of its own.
    frozen = functools.reduce(jnp.logical_or, jnp.unstack(metadata.overflowed, axis=1))
    if metadata.pool is not None:
        frozen |= metadata.pool.unreadable
    counts = jnp.where(frozen, 0, chunk.counts)
    own = metadata.of_layer(layer)
    before = own.lengths - counts
    valid &= (layer >= 0) & (layer < spec.layers) & fits(spec, before, own.oldest, counts, window)
    admitted = jnp.where(valid, counts, 0)
    refused = (counts > 0) & ~valid
    if spec.layers == 1:
        return metadata._replace(overflowed=metadata.overflowed | refused[:, None]), admitted
    # As in `plan`, the barrier lets XLA update the flags without a copy.
    admitted, refused = lax.optimization_barrier((admitted, refused))
    flags = refused[:, None]  # With every layer flagged, `resume` takes nothing back.
    if mid_step:
        some_lack_it = (metadata.lengths == before[:, None]).any(1) & chunk.valid
        staying = must_stay(metadata.lengths, before[:, None], counts[:, None])
        flags &= staying | ~some_lack_it[:, None]
    return metadata._replace(overflowed=metadata.overflowed | flags), admitted


def plan(
    spec: Spec, metadata: LayerMetadata, counts: Array, chunk: Chunk, window: Array | None, valid: Array
) -> Plan:
    """Admits `counts` of the chunk's tokens to each `valid` row that has room, and flags the others."""
    lengths = metadata.lengths
    oldest = metadata.oldest
    pool = metadata.pool
    copies = None
    admitted = valid & fits(spec, lengths, oldest, counts, window)
    if pool is not None:
        wanted = jnp.where(admitted, counts, 0)
        packed = chunk.packing is not None
        pool, served, copies = pages.extend(pool, lengths, wanted, chunk.tokens, spec.slots, packed)
        admitted &= served
    # Each of these values depends on the previous, so XLA fuses them into one GPU launch even for one row.
    taken = jnp.where(admitted, counts, 0)
    ends = lengths + taken
    overflowed = metadata.overflowed | (ends != lengths + counts)
    if oldest is not None:
        oldest = jnp.maximum(oldest, ends - spec.capacity)
    refused = counts - taken if spec.layers > 1 else None
    # The barrier keeps later steps from reading the old metadata, so that XLA can update it without a copy.
    return lax.optimization_barrier(
        Plan(LayerMetadata(ends, overflowed, oldest, pool), taken, copies, refused)
    )


def fits(spec: Spec, lengths: Array, oldest: Array | None, counts: Array, window: Array | None) -> Array:
    """Whether rows have room, leaving pages aside. Elementwise, since a GPU kernel calls this too."""
    if oldest is None:
        return lengths + counts <= spec.capacity
    assert window is not None
    window_is_held = jnp.maximum(lengths - window + 1, 0) >= oldest
    return window_is_held & (window <= spec.capacity) & (lengths + counts <= LONGEST_ROW)


def evicts_own_window(spec: Spec, tokens: int) -> bool:
    """Whether writing this many tokens to a ring could overwrite keys that the first new token sees."""
    return spec.ring and spec.capacity + tokens - 1 > spec.slots


def encoded(
    spec: Spec,
    offsets: Array | None,
    layer: Array,
    lengths: Array,
    chunk: Chunk,
    key: Array,
    value: Array | None,
) -> tuple[Encoded, Array | None]:
    """Keys and values `[B, T, K, D]` as the cache holds them, `[B, planes, K, T, D]`, real tokens first.

    Also returns the cache's key `offsets` (see `formats.py`). A row whose `lengths` in this layer is 0 gets
    its first new key as its offset.
    """
    key, value = jax.tree.map(chunk.move_padding_last, (key, value))
    token_offsets = None
    if offsets is not None:
        first_keys = key[:, 0] if chunk.packing is None else key[0].at[chunk.packing.starts].get(mode="clip")
        old = lax.dynamic_index_in_dim(offsets, layer, axis=1, keepdims=False)
        updated = jnp.where((lengths == 0)[:, None, None], entries.as_offsets(spec, first_keys), old)
        offsets = lax.dynamic_update_index_in_dim(offsets, updated, layer, axis=1)
        # Read back, so that nothing needs the old offsets, and XLA updates them without a copy.
        token_offsets = chunk.broadcast_to_tokens(
            lax.dynamic_index_in_dim(lax.optimization_barrier(offsets), layer, axis=1, keepdims=False)
        )
    new = entries.pack(spec, key, value, token_offsets)
    return jax.tree.map(lambda array: jnp.moveaxis(array, 1, 3), new), offsets


def write(spec: Spec, stored: Encoded, layer: Array, plan: Plan, chunk: Chunk, new: Encoded) -> Encoded:
    """Carries out a plan: its page copies, then its tokens."""
    if plan.copies is not None:
        stored = storage.copy_pages(stored, plan.copies)
    return write_tokens(spec, stored, layer, plan.after.table, plan.lengths_before, plan.counts, chunk, new)


def write_tokens(
    spec: Spec,
    stored: Encoded,
    layer: Array,
    table: Array | None,
    lengths: Array,
    counts: Array,
    chunk: Chunk,
    new: Encoded,
) -> Encoded:
    """Stores each row's first `counts` of the `encoded` tokens after its `lengths`."""
    if table is None and chunk.packing is None:  # Contiguous writes are cheaper than a scatter.
        if chunk.tokens <= (1 if spec.ring else spec.slots - spec.capacity):
            return storage.write_unused(stored, layer, new, lengths % spec.slots if spec.ring else lengths)
        if not spec.ring:
            return storage.write_run(stored, layer, new, lengths, counts)
    nth = jnp.arange(chunk.tokens, dtype=jnp.int32)[None] if chunk.packing is None else chunk.ranks
    rows, lengths, counts = map(
        chunk.broadcast_to_tokens, (jnp.arange(chunk.batch, dtype=jnp.int32), lengths, counts)
    )
    places = addressing.locate(table, rows, lengths + nth, spec.slots)
    # Of a chunk that is longer than its ring, only the last tokens are stored.
    kept = (nth < counts) & (nth >= jnp.maximum(counts - spec.slots * spec.pages_a_row, 0))
    return storage.scatter(stored, layer, places, jax.tree.map(lambda x: jnp.moveaxis(x, 3, 1), new), kept)
