"""What a layer or a model asks of a cache around a step: positions, lengths, and a rewind to `input_pos`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_kv import checks
from jax_kv.cache import programs, refusals, rows
from jax_kv.cache.cache import KVCache, spec_of, state_of, update_metadata, with_state
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.state import CacheMetadata

_last_stored_lengths = jax.jit(CacheMetadata.last_stored_lengths)


def lengths_between_steps(cache: KVCache) -> Array:
    """`KVCache.lengths`, for a caller who knows that no step is under way. It has nothing to infer."""
    return _last_stored_lengths(state_of(cache).metadata)


def next_positions(cache: KVCache, chunk: Chunk) -> Array:
    """The positions of a chunk that no layer has stored yet, for a model in which every layer stores."""
    return programs.positions(spec_of(cache), chunk, state_of(cache).metadata.lengths[:, -1])


def positions_in_layer(cache: KVCache, layer: ArrayLike | None, chunk: Chunk, stores: bool) -> Array:
    """The chunk's positions in a layer: after a row's tokens if the step `stores`, else the row's last."""
    spec = spec_of(cache)
    lengths = state_of(cache).metadata.lengths_in(spec.layer_index(layer))
    return programs.positions(spec, chunk, lengths if stores else lengths - chunk.counts)


def note_rotation(cache: KVCache, by_length: bool) -> KVCache:
    """Notes whether RoPE takes its positions from the cache's lengths, which `keep` must then not upset."""
    state = state_of(cache)
    old = state.metadata.rotated
    new = old | ~old if by_length else old & ~old  # Unlike a constant, this is placed and typed like the old.
    return with_state(cache, state._replace(metadata=state.metadata._replace(rotated=new)))


def seek(cache: KVCache, input_pos: ArrayLike | None, chunk: Chunk, window: int) -> KVCache:
    """Prepares a step over all layers, in which the real tokens get `input_pos`, or the next positions.

    Rows are rewound to fit, and a row whose positions leave a gap is handled like an overflow. Under `jit`, a
    row that a layer with this `window` would refuse is flagged here, before it loses or takes any token.
    """
    if input_pos is None:
        positions = next_positions(cache, chunk)
    else:
        shape = chunk.batch if chunk.packing is None else 1, chunk.tokens
        positions = jnp.atleast_2d(checks.integers("input_pos", input_pos, shape[1:], shape))
    back = _count_steps_back(state_of(cache).metadata.lengths[:, -1], positions, chunk)
    known = checks.concrete(back)
    if known is None:
        return update_metadata(cache, rows.rewind_to_append, (back, chunk, np.int32(window)))
    if (known < 0).any():
        refusals.raise_for_positions(cache, chunk, positions, int(known.argmin()))
    # No row needs flagging ahead: outside `jit` a refusal raises, and the caller keeps its cache.
    return update_metadata(cache, rows.rewind, back)


def _count_steps_back(lengths: Array, positions: Array, chunk: Chunk) -> Array:
    """How far to rewind each row so that its real tokens get these positions; negative if they cannot."""
    starts = positions - chunk.depths  # All of a row's tokens must give the same start.
    start = chunk.row_max(starts)
    lowest = -chunk.row_max(-starts)
    back = jnp.where((start == lowest) & (start >= 0), lengths - start, -1)
    return jnp.where(chunk.counts > 0, back, 0)
