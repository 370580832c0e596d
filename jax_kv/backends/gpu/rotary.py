"""RoPE in a kernel: vectors are rotated as they are loaded, which spares XLA's launches for it."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.gpu.warp.kernel import Ref
from jax_kv.backends.gpu.warp.lanes import Grid
from jax_kv.rope import Rotation


def load(
    grid: Grid,
    ref: Ref,
    vectors: Array,
    where: Array,
    columns: int,
    rotation: Rotation | None,
    *,
    first: Array | int = 0,
    angles: Array | None = None,
) -> Array:
    """`Grid.load` of an array `[B, T, heads, D]`, and then `rope.rotate` if there is a `rotation`.

    `angles` are the rows of the rotation's tables. By default each vector has its own token's.
    """
    loaded = grid.load(ref, vectors, where, columns, first)
    if rotation is None:
        return loaded
    *tokens, pairs = rotation.cos.shape
    if angles is None:
        angles = lax.rem(lax.div(vectors, ref.shape[2]), math.prod(tokens))
    feature = grid.column_range(columns) + grid.hide(jnp.int32(first))
    second = feature & 1 != 0 if rotation.interleaved else feature >= pairs
    pair = feature >> 1 if rotation.interleaved else jnp.where(second, feature - pairs, feature)
    distance = 1 if rotation.interleaved else pairs
    partner = jnp.where(second, feature - distance, feature + distance)

    def take(source: Ref, rows: Array, wanted: Array) -> Array:
        return grid.take(source, rows, where, wanted, together=distance).astype(jnp.float32)

    other = take(ref, vectors, partner) * grid.per_column(jnp.where(second, 1.0, -1.0), len(vectors))
    own = loaded.astype(jnp.float32)
    turned = own * take(rotation.cos, angles, pair) + other * take(rotation.sin, angles, pair)
    if 2 * pairs < ref.shape[-1]:
        turned = jnp.where(grid.per_column(pair, len(vectors)) < pairs, turned, own)
    return turned.astype(ref.dtype)
