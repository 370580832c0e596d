"""What a layer or a model does with a cache before a step."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_kv import checks
from jax_kv.cache import last_step, programs
from jax_kv.cache import rows as row_ops
from jax_kv.cache.cache import (
    KVCache,
    lengths_in_layer,
    spec_of,
    state_of,
    with_metadata,
    with_state,
)
from jax_kv.cache.chunk import Chunk
from jax_kv.checks import on_host
from jax_kv.errors import CacheOverflowError

_last_stored = jax.jit(last_step.last_stored)


def next_positions(cache: KVCache, chunk: Chunk) -> Array:
    """The positions of a checked chunk, for a model in which every layer stores."""
    return programs.positions(spec_of(cache), chunk, _last_lengths(cache))


def lengths_between_steps(cache: KVCache) -> Array:
    """`KVCache.lengths`, for a caller who knows that no step is under way."""
    return _last_stored(state_of(cache).metadata.lengths)


def _last_lengths(cache: KVCache) -> Array:
    return state_of(cache).metadata.lengths[:, -1]


def note_rotation(cache: KVCache, by_length: bool) -> KVCache:
    """Notes whether RoPE takes its positions from the cache's lengths, which `keep` must then not upset."""
    state = state_of(cache)
    old = state.metadata.rotated
    new = old | ~old if by_length else old & ~old  # Unlike a constant, this is placed and typed like the old.
    return with_state(cache, state._replace(metadata=state.metadata._replace(rotated=new)))


def positions_in_layer(cache: KVCache, layer: ArrayLike | None, chunk: Chunk, stores: bool) -> Array:
    """The chunk's positions in a layer: after a row's tokens if the step `stores`, else the row's last."""
    lengths = lengths_in_layer(cache, layer)
    return programs.positions(spec_of(cache), chunk, lengths if stores else lengths - chunk.counts)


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
    back = row_ops.steps_back(_last_lengths(cache), positions, chunk)
    if (known := checks.concrete(back)) is None:
        return with_metadata(cache, row_ops.rewind_to_append, (back, chunk, np.int32(window)))
    if (known < 0).any():
        row = int(known.argmin())
        own = on_host(chunk.real) & on_host(chunk.broadcast_to_tokens(jnp.arange(chunk.batch)) == row)
        given = np.broadcast_to(on_host(positions), own.shape)[own]
        raise CacheOverflowError(
            "input_pos must be consecutive (in a tree, follow the depths) and start between 0 and the "
            f"row's length. Row {row} has length {on_host(cache.lengths)[row]} and got "
            f"{np.array2string(given, threshold=12)}."
        )
    # No row needs flagging ahead: outside `jit` a refusal raises, and the caller keeps its cache.
    return with_metadata(cache, row_ops.rewind, back)
