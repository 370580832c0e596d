"""Moving each row's real tokens in front of its padding, and back."""

import jax.numpy as jnp
from jax import Array, lax


def ranks(real: Array) -> Array:
    """int32 `[B, T]`: the number of real tokens before each real token, and -1 at padding."""
    return jnp.where(real, jnp.cumsum(real, axis=1, dtype=jnp.int32) - 1, -1)


def move_padding_last(real: Array) -> Array:
    """int32 `[B, T]`: the index of each row's first real token, its second, and so on."""
    batch, tokens = real.shape
    indices = jnp.broadcast_to(jnp.arange(tokens, dtype=jnp.int32), real.shape)
    places = indices.at[jnp.arange(batch)[:, None], ranks(real)]
    return places.set(indices, mode="drop", wrap_negative_indices=False)


def reorder(array: Array, order: Array) -> Array:
    """The tokens of `array` `[B, T, ...]`, gathered by `order` `[B, T]`. A negative index reads token 0."""
    # The barriers make a CPU copy whole tokens, where a fused gather would go number by number.
    tokens = lax.optimization_barrier(array.reshape(*order.shape, -1))
    tokens = jnp.take_along_axis(tokens, order[..., None].clip(0), axis=1, mode="clip")
    return lax.optimization_barrier(tokens).reshape(array.shape)
