"""`cache.formats.encode` for the few new tokens of a decode step, in one launch."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.mosaic.machine.kernel import Kernel, Machine
from jax_kv.backends.mosaic.machine.warp import Warp
from jax_kv.cache.formats import LARGEST, Encoded, storage_dtype
from jax_kv.cache.spec import Spec, round_up


def encoded(machine: Machine, spec: Spec, key: Array, value: Array) -> Encoded:
    """`[B, T, K, D]` twice, as `[B, 2, K, T, D]` in the cache's format."""
    batch, tokens, heads, _ = key.shape
    shape = batch, 2, heads, tokens
    data = jax.ShapeDtypeStruct((*shape, spec.stored_dim), storage_dtype(spec.dtype, spec.quantize))
    kernel = Kernel("encode", functools.partial(_encode, spec), -(-batch * tokens * heads // 4), leads=True)
    results = Encoded._make([data, jax.ShapeDtypeStruct((*shape, 1), jnp.float32)])
    return machine.launch(kernel, (key, value), None, results)[1]


def _encode(spec: Spec, warp: Warp, given: tuple[Array, Array], _: None, out: Encoded, shared: None) -> None:
    """A warp takes one key, in the first line of its lanes, and the value, in the second."""
    assert spec.quantize
    batch, tokens, heads = given[0].shape[:3]
    grid, vector = warp.grid(2, 4), 4 * warp.block + warp.index
    plane, dim = grid.range(2), round_up(spec.stored_dim, grid.span)
    exists = vector < batch * tokens * heads
    key, value = (
        grid.load(given[n], plane * 0 + vector, (plane == n) & exists, dim).astype(jnp.float32)
        for n in (0, 1)
    )
    vectors = jnp.where(grid.per_row(plane == 0, dim), key, value)
    largest = jnp.abs(vectors).max(axis=1)
    scales = jnp.where(largest < jnp.inf, largest * (1 / LARGEST[spec.quantize]), jnp.nan)
    scaled = vectors / grid.per_row(jnp.where(scales > 0, scales, 1), dim)
    codes = jnp.round(scaled).astype(jnp.int32) if spec.quantize == "int8" else _fp8_bits(scaled)
    row, token, head = (
        lax.div(vector, tokens * heads),
        lax.rem(lax.div(vector, heads), tokens),
        lax.rem(vector, heads),
    )
    index = ((2 * row + plane) * heads + head) * tokens + token
    grid.store(out.data, index, exists, codes)
    grid.scatter(out.scales, index, scales, exists)


def _fp8_bits(x: Array) -> Array:
    """float8_e4m3fn, rounded to even, for `|x| <= 448`. Cards before sm_89 have no instruction for it."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    exponent = jnp.maximum((bits >> 23) & 0xFF, 121)  # Below 2^-6, fp8 is subnormal.
    # Added to 2^20 times its power of two, a number is rounded to three bits, which land at the very end.
    offset = (exponent + 20) << 23
    rounded = jnp.abs(x) + lax.bitcast_convert_type(offset, jnp.float32)
    return (
        ((bits >> 24) & 0x80)
        + ((exponent - 121) << 3)
        + lax.bitcast_convert_type(rounded, jnp.int32)
        - offset
    )
