"""How keys and values are encoded in storage: as they are, or in 8 bits with one scale a token and head.

In some models all of a head's keys lie close to one large vector, and 8 bits would lose what tells them
apart. So each row has an *offset* for each head, which is its first key. A key is stored as its difference
from the offset whenever that is smaller than the key, and a negative scale marks such a key:

    number = code * scale + (offset if scale < 0 else 0)
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_kv import checks, compat, derivatives

Quantize = Literal["int8", "fp8"]
Spread = Callable[[Array], Array]  # From one number for each vector, to one for each of its features.
Fold = Callable[[Callable[[Array, Any], Array], Sequence[float], Array], Array]  # As `functools.reduce`.

LARGEST = {"int8": 127.0, "fp8": 448.0}
SMALLEST_SCALE = 1e-30  # The first key is its own offset, and a scale of 0 could not mark that.
_NUDGES = 1 / 8, 1 / 16, 1 / 32, 1 / 64, 1 / 128  # The steps of a bisection, as fractions of one code.
_FP8_ERROR = 16  # Half of the gap between the two largest codes.
BF16_AS_INTEGERS = "before JAX 0.11, a bfloat16 cache holds its bits as integers"


class Encoded(NamedTuple):
    """Vectors in a storage format."""

    data: Array  # [..., D]
    scales: Array | None = None  # float32 [..., 1] when quantised, or [..., 2] for a key and a value `Joined`


class Joined(NamedTuple):
    """A layout in which one stored vector holds a key, from feature 0, and its value too.

    A narrower or wider value follows the padded key, and has a second scale. MLA's value is the key's start.
    """

    value_start: int
    value_dim: int
    widths: tuple[int, int]  # Of the key and the value, with their padding.


def storage_dtype(dtype: np.dtype, quantize: Quantize | None) -> np.dtype:
    """The dtype of `Encoded.data`.

    XLA's CPU compiler converts a whole array in order to update a part of it when the array is fp8 or,
    in older versions, bf16. Those are kept as unsigned integers with the same bits.
    """
    if quantize:
        return np.dtype(np.int8 if quantize == "int8" else np.uint8)
    return np.dtype(np.uint16) if dtype == jnp.bfloat16 and compat.WIDENS_BF16_TO_UPDATE else dtype


def encode(vectors: Array, quantize: Quantize | None, offsets: Array | None = None) -> Encoded:
    """`offsets` broadcast to the vectors."""
    stored = storage_dtype(vectors.dtype, quantize)
    if not quantize:
        return Encoded(_as(vectors, stored))
    vectors = derivatives.forbid_if_used(vectors.astype(jnp.float32), "quantised keys and values are rounded")
    # Eight bits hold no NaN or infinity. A scale of NaN shows wherever a back end applies it.
    scales = checks.fill_nan(_largest(vectors) / LARGEST[quantize], ~jnp.isfinite(vectors).all(-1))
    if offsets is not None:
        offsets = jnp.broadcast_to(offsets, vectors.shape)
    scaled, scales = to_scale(
        vectors, scales, offsets, quantize, lambda each: each[..., None], _fold_in_a_loop
    )
    if quantize == "int8":
        return Encoded(jnp.round(scaled).astype(stored), scales[..., None])
    return Encoded(lax.bitcast_convert_type(scaled.astype(jnp.float8_e4m3fn), stored), scales[..., None])


def to_scale(
    vectors: Array,
    scales: Array,
    offsets: Array | None,
    quantize: Quantize,
    spread: Spread,
    fold: Fold = functools.reduce,
) -> tuple[Array, Array]:
    """The numbers to round to codes, and the scales to store. The GPU's `encode` kernel calls this too.

    `scales` `[...]` are those of the `vectors` `[..., D]` with no offset subtracted.
    """
    if offsets is None:
        return vectors / spread(jnp.where(scales > 0, scales, 1)), scales
    differences = vectors - offsets
    distance = _largest(differences)
    smaller = jnp.maximum(distance * (1 / LARGEST[quantize]), SMALLEST_SCALE)
    near = (distance < _largest(vectors)) & (smaller < scales)
    stored_scales = jnp.where(near, -smaller, scales)
    vectors = jnp.where(spread(near), differences, vectors)
    scaled = vectors / spread(jnp.where(jnp.abs(stored_scales) > 0, stored_scales, 1))
    if quantize == "int8":
        # Nudged no further than this, a number is still within half a code of the scale without an offset.
        limit = jnp.where(near, 0.5 * (scales / smaller - 1), 0)
        scaled = _nudged(scaled, offsets, limit, spread, fold)
    return scaled, stored_scales


def _nudged(scaled: Array, offsets: Array, limit: Array, spread: Spread, fold: Fold) -> Array:
    """Moves each key by a fraction of a code along its offset, so that its rounding errors cancel there.

    Where keys share a large offset, queries are large in the same direction, and would multiply that part of
    the error. This is noise shaping, and reading the codes needs no knowledge of it.
    """
    direction = offsets / spread(jnp.maximum(_largest(offsets), SMALLEST_SCALE))

    def move(nudge: Array) -> Array:
        return scaled + spread(nudge) * direction

    def refine(nudge: Array, step: Any) -> Array:
        # Whole numbers have the same sum in any order, so the codes do not depend on the chunk's shape.
        error = jnp.round((jnp.round(move(nudge)) - scaled) * direction * 1024).sum(-1)
        return jnp.clip(nudge - jnp.clip(error, -step, step), -limit, limit)

    zeros = jnp.minimum(limit, 0)  # The limit is never negative, but may be infinite.
    return move(fold(refine, _NUDGES, zeros))


def _fold_in_a_loop(function: Callable[[Array, Any], Array], items: Sequence[float], first: Array) -> Array:
    """`functools.reduce` as a loop. Unrolled, a chain of sums takes XLA many seconds to fuse for a GPU."""
    last, _ = lax.scan(lambda state, item: (function(state, item), None), first, np.array(items, np.float32))
    return last


def _largest(vectors: Array) -> Array:
    return jnp.abs(vectors).max(-1)


def _as(array: Array, dtype: np.dtype) -> Array:
    """The same bits. JAX takes the derivative of any bitcast to be zero."""
    if array.dtype == dtype:
        return array
    return derivatives.forbid(lambda bits: lax.bitcast_convert_type(bits, dtype), BF16_AS_INTEGERS)(array)


def widen(data: Array) -> Array:
    if data.dtype == jnp.int8:
        return data.astype(jnp.float32)
    # XLA converts fp8 slowly on a CPU. Moved into a float16, its bits are the same number over 256.
    bits = (lax.bitcast_convert_type(data, jnp.int8).astype(jnp.int16) << 7) & ~0x4000
    return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 256


def decode(encoded: Encoded, dtype: np.dtype, offsets: Array | None = None) -> Array:
    if encoded.scales is None:
        return _as(encoded.data, dtype)
    vectors = widen(encoded.data) * encoded.scales
    if offsets is not None:
        vectors += jnp.where(encoded.scales < 0, offsets, 0)
        if dtype == np.float16:
            # Rounding a difference can carry a key past the largest number. One further out overflows.
            largest = float(np.finfo(dtype).max)
            rounding = jnp.abs(encoded.scales) * (1 if encoded.data.dtype == jnp.int8 else _FP8_ERROR)
            vectors = jnp.where(
                jnp.abs(vectors) <= largest + rounding, vectors.clip(-largest, largest), vectors
            )
    return vectors.astype(dtype)
