"""Keys and values in the format of storage: as they are, or in 8 bits with one scale a token and head.

In some models all of a head's keys lie close to one large vector, and 8 bits would lose what tells them
apart. So each row has an *offset* for each layer and head, which is its first key. A key is stored as its
difference from the offset whenever that is smaller than the key, and a negative scale marks such a key:

    number = code * scale + (offset if scale < 0 else 0)

A row keeps its offset until it is empty, even if a ring or `keep` drops its first token.

A token's *entry* in storage is `[planes, K, stored_dim]`. The *parts* of an entry are its key and its value,
each `[K, dim]` and unpadded. MLA's only part is the key.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax

from jax_kv import checks, derivatives
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.spec import NumberFormat, Quantize, Spec

Spread = Callable[[Array], Array]  # From one number for each vector, to one for each of its features.
_Refine = Callable[[Array, Array | float], Array]
Fold = Callable[[_Refine, Sequence[float], Array], Array]  # As `functools.reduce`.

LARGEST = {"int8": 127.0, "fp8": 448.0}
SMALLEST_SCALE = 1e-30  # The first key is its own offset, and a scale of 0 could not mark that.
_NUDGES = 1 / 8, 1 / 16, 1 / 32, 1 / 64, 1 / 128  # The steps of a bisection, as fractions of one code.
_FP8_ERROR = 16  # Half of the gap between the two largest codes.
BF16_AS_INTEGERS = "before JAX 0.11, a bfloat16 cache holds its bits as integers"


class Encoded(NamedTuple):
    """Vectors in a storage format, with all that it takes to decode them: a cache's storage, or some tokens.

    `data` and `scales` have an element for each token. `offsets` belong to the rows, so code that moves
    tokens goes through `map_tokens`, and code that decodes some of a cache's tokens first calls `narrow`.
    """

    data: Array  # [..., D]
    scales: Array | None = None  # float32 [..., 1] when quantised, or [..., 2] for a key and a value `Joined`
    offsets: Array | None = None  # float32 when quantised: [B, L, K, D], until narrowed to some keys

    @classmethod
    def zeros(cls, spec: Spec, batch_size: int) -> "Encoded":
        """The storage of an empty cache."""
        shape = spec.storage_shape(batch_size)
        data = jnp.zeros((*shape, spec.stored_dim), spec.number_format.storage_dtype)
        if not spec.quantize:
            return cls(data)
        scales = jnp.zeros((*shape, len(spec.joined_dims)), jnp.float32)
        heads = batch_size, spec.layers, spec.stored_heads
        return cls(data, scales, jnp.zeros((*heads, spec.pad_dim(spec.head_dim)), jnp.float32))

    @classmethod
    def partition(cls, spec: Spec) -> "Encoded":
        """A `PartitionSpec` for each array of a cache's storage."""
        axes = P(spec.stored_row_axes, None, spec.mesh_axes(2))
        return cls._make([axes, axes, axes] if spec.quantize else [axes, None, None])

    @property
    def tokens(self) -> "Encoded":
        """What it takes to copy the tokens, but not to decode them."""
        return Encoded(self.data, self.scales)

    def map_tokens(self, function: Callable[..., Array | np.ndarray], *others: "Encoded") -> "Encoded":
        """`jax.tree.map` over the arrays that have an element for each token."""
        tokens = jax.tree.map(function, self.tokens, *[other.tokens for other in others])
        return tokens._replace(offsets=self.offsets)

    def map_rows(self, spec: Spec, function: Callable[[Array], Array]) -> "Encoded":
        """`jax.tree.map` over the arrays of storage whose first axis is the rows. A pool's is its pages."""
        if spec.page_size:
            return self._replace(offsets=jax.tree.map(function, self.offsets))
        return jax.tree.map(function, self)

    def narrow(self, layers: Array | np.ndarray, rows: Array | np.ndarray | None = None) -> "Encoded":
        """The same tokens, for a reader of these layers and rows. The indices broadcast, and are in range.

        Without `rows`, it is for one layer of all the rows.
        """
        if self.offsets is None:
            return self
        if rows is None:
            return self._replace(offsets=lax.dynamic_index_in_dim(self.offsets, layers, 1, keepdims=False))
        return self._replace(offsets=self.offsets[rows, layers])


def encode_chunk(
    spec: Spec, stored: Encoded, layer: Array, lengths: Array, chunk: Chunk, key: Array, value: Array | None
) -> tuple[Encoded, Encoded]:
    """The storage, ready for the chunk, and the chunk's entries `[B, planes, K, T, D]`, real tokens first.

    A row whose `lengths` in this layer is 0 gets its first new key as its offset.
    """
    key, value = jax.tree.map(chunk.move_padding_last, (key, value))
    if stored.offsets is None:
        return stored, encode_heads_first(spec, key, value)
    first_keys = key[:, 0] if chunk.packing is None else key[0].at[chunk.packing.starts].get(mode="clip")
    old = lax.dynamic_index_in_dim(stored.offsets, layer, axis=1, keepdims=False)
    updated = jnp.where((lengths == 0)[:, None, None], _to_offsets(spec, first_keys), old)
    offsets = lax.dynamic_update_index_in_dim(stored.offsets, updated, layer, axis=1)
    # Read back, so that nothing needs the old offsets, and XLA updates them without a copy.
    updated = lax.dynamic_index_in_dim(lax.optimization_barrier(offsets), layer, axis=1, keepdims=False)
    new = encode_heads_first(spec, key, value, chunk.broadcast_to_tokens(updated))
    stored = stored._replace(offsets=offsets)
    return stored, new._replace(offsets=stored.narrow(layer).offsets)


def encode_heads_first(spec: Spec, key: Array, value: Array | None, offsets: Array | None = None) -> Encoded:
    """Keys and values `[B, T, K, dim]` as entries with the axes of storage, `[B, planes, K, T, D]`."""
    return _encode_entries(spec, key, value, offsets).map_tokens(lambda array: jnp.moveaxis(array, 1, 3))


def decode_entries(spec: Spec, entries: Encoded) -> tuple[Array, Array]:
    """The keys and the values, each `[..., K, dim]`."""
    parts = [decode(part, spec.dtype) for part in split_entries(spec, entries)]
    return parts[0], parts[0][..., : spec.value_dim] if spec.values_in_keys else parts[1]


def split_entries(spec: Spec, entries: Encoded) -> list[Encoded]:
    """The entries' parts. They no longer depend on the cache's padding or layout."""

    def cut(plane: int, nth: int, dim: int) -> Encoded:
        first = nth * spec.pad_dim(spec.head_dim)
        scales = None if entries.scales is None else entries.scales[..., plane, :, nth : nth + 1]
        return Encoded(entries.data[..., plane, :, first : first + dim], scales)

    parts = [cut(plane, *each) for plane in range(spec.planes) for each in enumerate(spec.joined_dims)]
    if entries.offsets is not None:
        parts[0] = parts[0]._replace(offsets=entries.offsets[..., : spec.head_dim])
    return parts


def download_rows(spec: Spec, stored: Encoded, keys: Encoded) -> Encoded:
    """Keys that were copied from storage to the host, completed with what belongs to their rows."""
    if stored.offsets is None:
        return keys
    offsets = checks.on_host(stored.offsets)[:, :, :: spec.head_copies, : spec.head_dim]
    return Encoded._make([keys.data, keys.scales, offsets])


def begin_rows(
    spec: Spec, source: NumberFormat, stored: Encoded, rows: Array, first_keys: Encoded
) -> Encoded:
    """Readies quantised storage for `convert`. Entries of `rows` that are past the last row are passed over.

    `first_keys` `[rows, L, K, D]` are in the `source` format, and are the first that those rows will hold.
    """
    assert stored.offsets is not None
    if first_keys.offsets is not None and source == spec.number_format:
        keys = first_keys.offsets
    else:
        keys = decode(first_keys, source.dtype).astype(spec.dtype)
    offsets = jnp.repeat(_to_offsets(spec, keys), spec.head_copies, axis=2)
    return stored._replace(offsets=stored.offsets.at[rows].set(offsets, mode="drop"))


def convert(spec: Spec, source: NumberFormat, parts: Sequence[Encoded], target: Encoded) -> Encoded:
    """Entries for this cache, from the parts of another's tokens. `put` and `load_cache` both convert so.

    In the same format the bits are kept. Otherwise it is as if the tokens were read, cast and appended.
    `target` is this cache's storage, narrowed to the rows that the tokens are for.
    """
    if source == spec.number_format:
        return _join_parts(spec, parts)
    key = decode(parts[0], source.dtype)
    value = None if spec.values_in_keys else decode(parts[1], source.dtype)
    return _encode_entries(spec, key, value, target.offsets)


def _encode_entries(spec: Spec, key: Array, value: Array | None, offsets: Array | None) -> Encoded:
    """Keys and values `[..., K, dim]` as entries in the cache's format. `offsets` broadcast to the keys."""
    key = _pad_features(spec, key.astype(spec.dtype))
    if value is None or spec.values_in_keys:
        return _join_parts(spec, [_encode(key, spec.quantize, offsets)])
    value = _pad_features(spec, value.astype(spec.dtype))
    if spec.joined:
        return _join_parts(spec, [_encode(key, spec.quantize, offsets), _encode(value, spec.quantize)])
    if offsets is not None:  # Values get an offset of 0, which `_encode` never subtracts.
        offsets = jnp.stack([offsets, jnp.zeros_like(offsets)], axis=-3)
    both = jnp.stack([key, value], axis=-3)  # For one GPU launch.
    return _encode(both, spec.quantize, offsets)


def _join_parts(spec: Spec, parts: Sequence[Encoded]) -> Encoded:
    """Entries from parts that are in the cache's number format already."""
    padded = [Encoded(_pad_features(spec, part.data), part.scales) for part in parts]
    if spec.joined:
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=-1)[..., None, :, :], *padded)
    return jax.tree.map(lambda *arrays: jnp.stack(arrays, axis=-3), *padded)


def _to_offsets(spec: Spec, first_keys: Array) -> Array:
    """The key offsets of rows that begin with these keys `[..., K, D]`: float32, finite and padded."""
    keys = lax.stop_gradient(first_keys).astype(jnp.float32)
    return _pad_features(spec, jnp.where(jnp.isfinite(keys), keys, 0))


def _pad_features(spec: Spec, vectors: Array) -> Array:
    dim = vectors.shape[-1]
    return jnp.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, spec.pad_dim(dim) - dim)])


def _encode(vectors: Array, quantize: Quantize | None, offsets: Array | None = None) -> Encoded:
    """`offsets` broadcast to the vectors."""
    stored = NumberFormat(vectors.dtype, quantize).storage_dtype
    if not quantize:
        return Encoded(_reinterpret(vectors, stored))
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
        scaled = _nudge(scaled, offsets, limit, spread, fold)
    return scaled, stored_scales


def _nudge(scaled: Array, offsets: Array, limit: Array, spread: Spread, fold: Fold) -> Array:
    """Moves each key by a fraction of a code along its offset, so that its rounding errors cancel there.

    Where keys share a large offset, queries are large in the same direction, and would multiply that part of
    the error. This is noise shaping, and reading the codes needs no knowledge of it.
    """
    direction = offsets / spread(jnp.maximum(_largest(offsets), SMALLEST_SCALE))

    def move(nudge: Array) -> Array:
        return scaled + spread(nudge) * direction

    def refine(nudge: Array, step: Array | float) -> Array:
        # Whole numbers have the same sum in any order, so the codes do not depend on the chunk's shape.
        error = jnp.round((jnp.round(move(nudge)) - scaled) * direction * 1024).sum(-1)
        return jnp.clip(nudge - jnp.clip(error, -step, step), -limit, limit)

    zeros = jnp.minimum(limit, 0)  # `limit * 0` would be NaN where the limit is infinite.
    return move(fold(refine, _NUDGES, zeros))


def _fold_in_a_loop(function: _Refine, items: Sequence[float], first: Array) -> Array:
    """`functools.reduce` as a loop. Unrolled, a chain of sums takes XLA many seconds to fuse for a GPU."""

    def apply(state: Array, item: Array | np.ndarray) -> tuple[Array, None]:
        return function(state, jnp.asarray(item)), None

    last, _ = lax.scan(apply, first, np.array(items, np.float32))
    return last


def decode(encoded: Encoded, dtype: np.dtype) -> Array:
    """The vectors, in this dtype. Their offsets, if any, broadcast to them."""
    if encoded.scales is None:
        return _reinterpret(encoded.data, dtype)
    vectors = widen(encoded.data) * encoded.scales
    if encoded.offsets is not None:
        vectors += jnp.where(encoded.scales < 0, encoded.offsets, 0)
        if dtype == np.float16:
            # Rounding a difference can carry a key past the largest number. One further out overflows.
            largest = float(np.finfo(dtype).max)
            rounding = jnp.abs(encoded.scales) * (1 if encoded.data.dtype == jnp.int8 else _FP8_ERROR)
            in_range = jnp.abs(vectors) <= largest + rounding
            vectors = jnp.where(in_range, vectors.clip(-largest, largest), vectors)
    return vectors.astype(dtype)


def widen(data: Array) -> Array:
    """Codes as float32."""
    if data.dtype == jnp.int8:
        return data.astype(jnp.float32)
    # XLA converts fp8 slowly on a CPU. Moved into a float16, its bits are the same number over 256.
    bits = (lax.bitcast_convert_type(data, jnp.int8).astype(jnp.int16) << 7) & ~0x4000
    return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 256


def _largest(vectors: Array) -> Array:
    return jnp.abs(vectors).max(-1)


def _reinterpret(array: Array, dtype: np.dtype) -> Array:
    """The same bits. JAX takes the derivative of any bitcast to be zero."""
    if array.dtype == dtype:
        return array
    return derivatives.forbid(lambda bits: lax.bitcast_convert_type(bits, dtype), BF16_AS_INTEGERS)(array)
