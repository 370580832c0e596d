"""Appending a chunk to one layer: admit the rows, encode their tokens, and write them."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache import addressing, admission, entries, storage
from jax_kv.cache.admission import LONGEST_ROW as LONGEST_ROW
from jax_kv.cache.admission import Admitted
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State


def append(spec: Spec, state: State, layer: Array, chunk: Chunk, key: Array, value: Array | None) -> State:
    """Stores the chunk's real tokens in the rows that have room, and flags the others."""
    metadata, admitted = admission.admit_tokens(spec, state.metadata, layer, chunk, None, chunk.valid)
    layer = layer.clip(0, spec.layers - 1)
    new, offsets = encode(spec, state.key_offsets, layer, admitted.lengths, chunk, key, value)
    return write(spec, State(state.storage, metadata, offsets), layer, admitted, chunk, new)


def encode(
    spec: Spec,
    offsets: Array | None,
    layer: Array,
    lengths: Array,
    chunk: Chunk,
    key: Array,
    value: Array | None,
) -> tuple[Encoded, Array | None]:
    """Keys and values `[B, T, K, D]` as the cache holds them, `[B, planes, K, T, D]`, real tokens first.

    Also returns the cache's key `offsets` (see `quantize.py`). A row whose `lengths` in this layer is 0 gets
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


def write(spec: Spec, state: State, layer: Array, admitted: Admitted, chunk: Chunk, new: Encoded) -> State:
    """Copies the pages that the admitted rows must not share, then stores those rows' encoded tokens."""
    stored = state.storage
    if admitted.copies is not None:
        stored = storage.copy_pages(stored, admitted.copies)
    lengths = admitted.lengths
    contiguous = not spec.page_size and chunk.packing is None  # Such writes are cheaper than a scatter.
    if contiguous and chunk.tokens <= (1 if spec.ring else spec.slots - spec.capacity):
        stored = storage.write_unused(stored, layer, new, lengths % spec.slots if spec.ring else lengths)
    elif contiguous and not spec.ring:
        stored = storage.write_run(stored, layer, new, lengths, admitted.counts)
    else:
        places, kept = _locate(spec, state.metadata.table, admitted, chunk)
        tokens_first = jax.tree.map(lambda array: jnp.moveaxis(array, 3, 1), new)
        stored = storage.scatter(stored, layer, places, tokens_first, kept)
    return state._replace(storage=stored)


def _locate(
    spec: Spec, table: Array | None, admitted: Admitted, chunk: Chunk
) -> tuple[addressing.Places, Array]:
    """Where each encoded token goes, and whether it is to be stored."""
    nth = jnp.arange(chunk.tokens, dtype=jnp.int32)[None] if chunk.packing is None else chunk.ranks
    rows = chunk.broadcast_to_tokens(jnp.arange(chunk.batch, dtype=jnp.int32))
    positions = chunk.broadcast_to_tokens(admitted.lengths) + nth
    counts = chunk.broadcast_to_tokens(admitted.counts)
    # Of a chunk that is longer than its ring, only the last tokens are stored.
    kept = (nth < counts) & (nth >= jnp.maximum(counts - spec.slots * spec.pages_a_row, 0))
    return addressing.locate(table, rows, positions, spec.slots), kept
