"""What a layer or a model does with a cache before and after a step."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_kv import checks
from jax_kv.cache import rows as row_ops
from jax_kv.cache.kv_cache import KVCache, describe_room, spec_of, state_of, with_metadata
from jax_kv.checks import on_host
from jax_kv.errors import CacheOverflowError


def token_mask(mask: ArrayLike | None, batch: int, tokens: int) -> Array:
    """bool `[B, T]`: the real tokens, which are all of them if `mask` is None."""
    if mask is None:
        return jnp.ones((batch, tokens), bool)
    return jnp.asarray(checks.mask(mask, batch, tokens), bool)


def lengths_in_layer(cache: KVCache, layer: ArrayLike | None) -> Array:
    return jnp.take(state_of(cache).metadata.lengths, spec_of(cache).layer_index(layer), axis=0, mode="clip")


def seek(cache: KVCache, input_pos: ArrayLike | None, mask: ArrayLike, window: int) -> KVCache:
    """Prepares a step over all layers, in which the real tokens get `input_pos`, or the next positions.

    Rows are rewound to fit, and a row whose positions leave a gap is handled like an overflow. Under `jit`, a
    row that a layer with this `window` would refuse is flagged here, before it loses or takes any token.
    """
    mask = checks.mask(mask, cache.batch_size, "T").astype(bool)
    input_pos = cache.positions(mask) if input_pos is None else input_pos
    positions = checks.integers("input_pos", input_pos, mask.shape[1:], mask.shape)
    back = row_ops.steps_back(cache.lengths, positions, mask)
    if (known := checks.concrete(back)) is None:
        return with_metadata(cache, row_ops.rewind_to_append, (back, mask, np.int32(window)))
    if (known < 0).any():
        row = int(known.argmin())
        given = np.broadcast_to(on_host(positions), mask.shape)[row][on_host(mask)[row]]
        raise CacheOverflowError(
            f"input_pos must be consecutive and start between 0 and the row's length. Row {row} has "
            f"length {on_host(cache.lengths)[row]} and got {np.array2string(given, threshold=12)}."
        )
    # A step that is not traced raises if it must, and the caller keeps the cache that it passed.
    return with_metadata(cache, row_ops.rewind, back)


def raise_if_refused(before: KVCache, after: KVCache, mask: ArrayLike) -> None:
    """Turns the flags of a compiled append into an error, unless the caller is being traced too."""
    if checks.is_traced(after):
        return
    counts = on_host(mask).astype(bool).sum(1)
    refused = np.flatnonzero(on_host(after.overflowed) & (counts > 0))
    if not refused.size:
        return
    row = refused[0]
    if on_host(before.overflowed)[row]:
        cause = "it is frozen by an earlier overflow. Call resume(), reset() or put() first"
    elif spec_of(before).ring:
        cause = (
            "their window reaches a key that was evicted. Use a smaller window (a rewind by n needs "
            "capacity >= window + n), or reset() the row"
        )
    else:
        cause = (
            f"they do not fit {describe_room(before)}. Make room with rewind() or reset(), or use a larger "
            "cache"
        )
    raise CacheOverflowError(
        f"Row {row}, at length {on_host(before.lengths)[row]}, cannot take {counts[row]} more "
        f"tokens: {cause}."
    )
