"""Quantises new tokens in one launch, as `cache.quantize.encode_chunk` does in many."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.gpu import rotary
from jax_kv.backends.gpu.problem import find_real_token, read_mask
from jax_kv.backends.gpu.reader import locate_entry
from jax_kv.backends.gpu.warp.kernel import Kernel, Machine, Ref, declare_output
from jax_kv.backends.gpu.warp.lanes import Grid
from jax_kv.backends.gpu.warp.warp import Warp
from jax_kv.cache.quantize import LARGEST, Encoded, to_scale
from jax_kv.cache.spec import Quantize, Spec
from jax_kv.rope import Rotation

_HEADS_A_WARP = 4  # Eight lanes take one head of one token.


class NewTokens(NamedTuple):
    key: Array  # [B, T, K, D], or [1, N, K, D] if packed
    value: Array | None  # Like `key`, with `value_dim` features, or None if the keys hold the values
    lengths: Array  # int32 [B], or [B, L] for all layers: before the append
    layer: Array
    mask: Array | None = None  # [B, T], for a decode step. Without it, each row's real tokens come first.
    packed_rows: Array | None = None  # int32 [N]: each packed token's row
    packed_starts: Array | None = None  # int32 [B]: each row's first packed token
    rotation: Rotation | None = None  # Still to be applied to the keys.


def launch(
    machine: Machine, spec: Spec, new: NewTokens, stored: Encoded, *, before_decode: bool
) -> tuple[Encoded, Encoded]:
    """The storage with its new offsets, and the tokens as `[B, planes, K, T, D]`, in their given order."""
    batch, tokens, heads, _ = new.key.shape
    shape = batch, spec.planes, heads, tokens
    data = declare_output((*shape, spec.stored_dim), spec.number_format.storage_dtype)
    scales = declare_output((*shape, len(spec.joined_dims)), jnp.float32)
    blocks = -(-batch * tokens * heads // (4 * _HEADS_A_WARP))
    kernel = Kernel("encode", functools.partial(_encode, spec), blocks, launches_dependents=before_decode)
    offsets, results = machine.launch(kernel, new, stored.offsets, Encoded(data, scales))
    return stored._replace(offsets=offsets), results


def _encode(spec: Spec, warp: Warp, new: NewTokens, offsets: Array, out: Encoded, shared: None) -> None:
    batch, tokens, heads, _ = new.key.shape
    grid = warp.grid(_HEADS_A_WARP, 4)
    vector = (4 * warp.block + warp.index) * _HEADS_A_WARP + grid.range(_HEADS_A_WARP)
    exists = vector < batch * tokens * heads
    vector = jnp.minimum(vector, batch * tokens * heads - 1)
    row = lax.div(vector, tokens * heads)
    head = lax.rem(vector, heads)
    token = lax.rem(lax.div(vector, heads), tokens)
    key_index = (spec.planes * row * heads + head) * tokens + token
    key_width = spec.pad_dim(spec.head_dim)

    def store(vectors: Array, offsets: Array | None, index: Array, nth: int) -> None:
        """Quantises and stores at `index`. `nth` is 1 for a value that is joined to its key, or else 0."""
        assert spec.quantize
        assert out.scales is not None
        spread = functools.partial(grid.per_row, columns=vectors.shape[1])
        scales = _compute_scales(spec.quantize, vectors)
        scaled, scales = to_scale(vectors, scales, offsets, spec.quantize, spread)
        codes = jnp.round(scaled).astype(jnp.int32) if spec.quantize == "int8" else _to_fp8_bits(scaled)
        grid.store(out.data, index, exists, codes, jnp.int32(nth * key_width))
        grid.scatter(out.scales, index * len(spec.joined_dims) + nth, scales, exists)

    key = rotary.load(grid, new.key, vector, exists, key_width, new.rotation).astype(jnp.float32)
    store(key, _load_or_set_offsets(warp, grid, new, offsets, (row, token, head), exists), key_index, 0)
    if new.value is not None:
        value = grid.load(new.value, vector, exists, spec.pad_dim(spec.value_dim)).astype(jnp.float32)
        place = (key_index, 1) if spec.joined else (key_index + heads * tokens, 0)
        store(value, None, *place)


def _load_or_set_offsets(
    warp: Warp, grid: Grid, new: NewTokens, offsets: Ref, place: tuple[Array, Array, Array], exists: Array
) -> Array:
    """The offset of the key at `place` in `new.key`. An empty row's is its first real key, which is stored.

    Only empty rows' offsets are written, and only other rows' offsets are read, so warps cannot race.
    """
    row, token, head = place
    tokens = new.key.shape[1]
    _, layers, heads, width = offsets.shape
    if new.packed_rows is None or new.packed_starts is None:
        marks = None if new.mask is None else read_mask(grid, new.mask, row).marks
        cache_row = row
        first_token = find_real_token(marks, row * 0, tokens)
    else:
        cache_row = grid.gather(new.packed_rows, token)
        first_token = jnp.minimum(grid.gather(new.packed_starts, cache_row), tokens - 1)
    layer = jnp.clip(warp.lanes.gather(new.layer, 0), 0, layers - 1)
    row_of_layer = locate_entry(cache_row, layer, layers)
    empty = grid.gather(new.lengths, row_of_layer if new.lengths.ndim == 2 else cache_row) == 0
    first_vector = (row * tokens + first_token) * heads + head
    first = rotary.load(grid, new.key, first_vector, empty, width, new.rotation).astype(jnp.float32)
    first = jnp.where(jnp.abs(first) < jnp.inf, first, 0)
    index = row_of_layer * heads + head
    grid.store(offsets, index, exists & empty & (token == first_token), first)
    return first + grid.load(offsets, index, ~empty, width)


def _compute_scales(quantize: Quantize, vectors: Array) -> Array:
    largest = jnp.abs(vectors).max(axis=1)
    return jnp.where(largest < jnp.inf, largest * (1 / LARGEST[quantize]), jnp.nan)


def _to_fp8_bits(x: Array) -> Array:
    """float8_e4m3fn, rounded to even, for `|x| <= 448`. Cards before sm_89 have no instruction for it."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    exponent = jnp.maximum((bits >> 23) & 0xFF, 121)  # Below 2^-6, fp8 is subnormal.
    # Added to 2^20 times its power of two, a number is rounded to three bits, which end up lowest.
    rounder = (exponent + 20) << 23
    rounded = lax.bitcast_convert_type(jnp.abs(x) + lax.bitcast_convert_type(rounder, jnp.float32), jnp.int32)
    return ((bits >> 24) & 0x80) + ((exponent - 121) << 3) + rounded - rounder
