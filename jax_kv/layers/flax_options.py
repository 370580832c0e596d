"""Flax's own options, as both layers take them: initialisers and precision."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

Initializer = Callable[..., object]
"""`(key, shape, dtype)` to an array, which a partitioning annotation may have boxed."""

Precision = (
    str | lax.Precision | tuple[str, str] | tuple[lax.Precision, lax.Precision] | lax.DotAlgorithmPreset
)


def lecun_normal(key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Flax's default for kernels. Flax's own is a closure, so a module that held it could not be pickled."""
    return jax.nn.initializers.lecun_normal()(key, tuple(shape), dtype)


def precision_name(precision: Precision | None) -> str | None:
    """As `jax.default_matmul_precision` takes it. That has one for both operands: the higher of a pair."""
    if precision is None:
        return None
    if isinstance(precision, lax.DotAlgorithmPreset):
        precision = precision.name
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        return "default" if precision == "DEFAULT" else precision
    pair = precision if isinstance(precision, tuple) and len(precision) == 2 else (precision,)
    try:
        return max(map(lax.Precision, pair), key=lambda level: level.value).name.lower()
    except (TypeError, ValueError):
        raise ValueError(
            "precision must be None, a jax.lax.Precision or its name, a pair of those, or a "
            f"DotAlgorithmPreset, got {precision!r}"
        ) from None
