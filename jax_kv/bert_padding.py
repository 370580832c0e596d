"""flash-attn's `bert_padding`, with static shapes: from a padded batch to packed tokens, and back."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_kv import checks

__all__ = ["pad_input", "unpad_input"]


def unpad_input(x: ArrayLike, mask: ArrayLike) -> tuple[Array, Array, Array, int, Array]:
    """Packs the real tokens of `x` `[B, T, ...]` end to end. `mask` `[B, T]`, bool or 0/1, marks them.

    Returns:
        `packed` `[B * T, ...]`: the real tokens in order, then zeros.
        `indices`, int32 `[B * T]`: where each entry lay in the flattened batch, and `B * T` after the last.
        `cu_seqlens`, int32 `[B + 1]`: where each row begins in `packed`, and where the last one ends.
        `max_seqlen`: `T`, which is known while tracing.
        `seqlens`, int32 `[B]`: the number of real tokens in each row.
    """
    x = jnp.asarray(x)
    if x.ndim < 2:
        raise ValueError(f"x must be of shape [B, T, ...], got {list(x.shape)}.")
    batch, tokens = x.shape[:2]
    real, places = jnp.asarray(checks.mask(mask, batch, tokens), bool), batch * tokens
    indices = jnp.flatnonzero(real, size=places, fill_value=places).astype(jnp.int32)
    packed = x.reshape(places, *x.shape[2:]).at[indices].get(mode="fill", fill_value=0)
    seqlens = real.sum(1, dtype=jnp.int32)
    cu_seqlens = jnp.cumulative_sum(seqlens, dtype=jnp.int32, include_initial=True)
    return packed, indices, cu_seqlens, tokens, seqlens


def pad_input(packed: ArrayLike, indices: ArrayLike, batch: int, seqlen: int) -> Array:
    """Undoes `unpad_input`: `[batch, seqlen, ...]`, with each entry of `packed` at its index and 0 elsewhere.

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
    padded = jnp.zeros_like(packed, shape=(places, *packed.shape[1:]))
    padded = padded.at[indices].set(packed, mode="drop", wrap_negative_indices=False)
    return padded.reshape(batch, seqlen, *packed.shape[1:])
