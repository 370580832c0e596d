"""Applying a rotary embedding, whether its angles come from `RoPE` or from flash-attn's tables."""

import functools

import jax
import jax.numpy as jnp

from jax_kv.attention.explicit_axes import as_automatic, split_of


@functools.partial(jax.jit, static_argnames="interleaved", inline=True)
def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool) -> jax.Array:
    """Turns the leading pairs of `x` `[B, T, H, D]`, in float32, by `cos` and `sin` `[B, T, pairs]`."""
    return as_automatic(functools.partial(_rotate, interleaved=interleaved), split_of(x), x, cos, sin)


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool) -> jax.Array:
    pairs = cos.shape[-1]
    cos, sin = (table.astype(jnp.float32)[:, :, None] for table in (cos, sin))
    leading = x[..., : 2 * pairs].astype(jnp.float32)
    if interleaved:
        a, b = leading[..., 0::2], leading[..., 1::2]
    else:
        a, b = leading[..., :pairs], leading[..., pairs:]
    turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1 if interleaved else -2)
    turned = turned.reshape(leading.shape).astype(x.dtype)
    return turned if turned.shape == x.shape else jnp.concatenate([turned, x[..., 2 * pairs :]], axis=-1)
