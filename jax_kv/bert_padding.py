"""flash-attn's `bert_padding`, with static shapes: from a padded batch to packed tokens, and back."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import P
from jaxtyping import Array, ArrayLike, Int, Shaped

from jax_kv import checks
from jax_kv.sharding import auto_partition, split_of

__all__ = ["pad_input", "unpad_input"]


def unpad_input(
    x: Shaped[ArrayLike, "B T ..."], mask: Shaped[ArrayLike, "B T"]
) -> tuple[Shaped[Array, "B*T ..."], Int[Array, " B*T"], Int[Array, " B+1"], int, Int[Array, " B"]]:
    """Packs the real tokens of `x` end to end. `mask`, bool or 0/1, marks them.

    A traced mask with other values cannot raise. That row's tokens are then NaN, or if `x` holds no floats,
    the row ends at -1 in `cu_seqlens`, which attention refuses.

    Returns:
        `packed`: the real tokens in order, then zeros.
        `indices`: where each entry lay in the flattened batch, and `B * T` after the last.
        `cu_seqlens`: where each row begins in `packed`, and where the last row ends.
        `max_seqlen`: `T`, which is known while tracing.
        `seqlens`: the number of real tokens in each row.
    """
    x = jnp.asarray(x)
    if x.ndim < 2:
        raise ValueError(f"x must be of shape [B, T, ...], got {list(x.shape)}.")
    batch, tokens = x.shape[:2]
    packed, indices, cu_seqlens, seqlens = _unpad(x, checks.mask(mask, batch, tokens))
    return packed, indices, cu_seqlens, tokens, seqlens


def pad_input(
    packed: Shaped[ArrayLike, "N ..."], indices: Int[ArrayLike, " N"], batch: int, seqlen: int
) -> Shaped[Array, "batch seqlen ..."]:
    """Undoes `unpad_input`: each entry of `packed` goes to its index, and the rest is 0.

    Entries whose index is `batch * seqlen` are padding, and may hold anything.
    """
    packed = jnp.asarray(packed)
    places = checks.size("batch", batch, least=0) * checks.size("seqlen", seqlen, least=0)
    if not packed.ndim or len(packed) > places:
        raise ValueError(
            f"packed must be of shape [N, ...], with N at most batch * seqlen = {places}, "
            f"got {list(packed.shape)}."
        )
    indices = checks.integers("indices", indices, (len(packed),), least=0, below=places + 1)
    return _pad(packed, indices, int(batch), int(seqlen))


@jax.jit
def _unpad(x: Array, mask: Array) -> tuple[Array, Array, Array, Array]:
    def pack(x: Array, mask: Array) -> tuple[Array, Array, Array, Array]:
        real = mask.astype(bool)
        seqlens = real.sum(1, dtype=jnp.int32)
        ends = jnp.cumsum(seqlens, dtype=jnp.int32)
        refused = ~checks.valid_mask_rows(mask)
        if jnp.issubdtype(x.dtype, jnp.floating):
            x = checks.fill_nan(x, jnp.expand_dims(refused, range(1, x.ndim)))
        else:
            ends = jnp.where(refused, -1, ends)
        indices = jnp.flatnonzero(real, size=real.size, fill_value=real.size).astype(jnp.int32)
        packed = x.reshape(real.size, *x.shape[2:]).at[indices].get(mode="fill", fill_value=0)
        return packed, indices, jnp.pad(ends, (1, 0)), seqlens

    rows, _, *features = split_of(x)
    return auto_partition(pack, (P(rows, *features), P(rows), P(), P(rows)))(x, mask)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _pad(packed: Array, indices: Array, batch: int, seqlen: int) -> Array:
    def spread(packed: Array, indices: Array) -> Array:
        padded = jnp.zeros_like(packed, shape=(batch * seqlen, *packed.shape[1:]))
        padded = padded.at[indices].set(packed, mode="drop", wrap_negative_indices=False)
        return padded.reshape(batch, seqlen, *packed.shape[1:])

    # The rows are split over the devices that split the tokens, if they divide evenly.
    tokens, *features = split_of(packed)
    mesh = jax.typeof(packed).sharding.mesh
    devices = math.prod(mesh.shape[name] for name in jax.tree.leaves(tokens))
    return auto_partition(spread, P(None if batch % devices else tokens, None, *features))(packed, indices)
