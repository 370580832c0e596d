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
    """Flax's default for kernels. Flax's function is a closure, which would make a layer unpicklable."""
    return jax.nn.initializers.lecun_normal()(key, tuple(shape), dtype)


def check_parameter_options(
    *,
    use_bias: bool,
    dtype: DTypeLike | None,
    param_dtype: DTypeLike,
    kernel_init: Initializer,
    out_kernel_init: Initializer | None,
    bias_init: Initializer,
) -> None:
    """Raises an error that names the option, where Flax would fail later with an obscure message."""
    initializers = {"kernel_init": kernel_init, "out_kernel_init": out_kernel_init or kernel_init}
    if use_bias:
        initializers["bias_init"] = bias_init
    for name, init in initializers.items():
        if not callable(init):
            raise TypeError(
                f"{name} must be a function of (key, shape, dtype), such as jax.nn.initializers.normal(), "
                f"got {init!r}. Leave it out for the default."
            )
    for name, given in {"dtype": dtype, "param_dtype": param_dtype}.items():
        if not _is_floating(given):
            raise TypeError(f"{name} must be a floating-point dtype, such as jnp.float32, got {given!r}.")


def _is_floating(dtype: DTypeLike | None) -> bool:
    """True for None too, which stands for JAX's default float."""
    try:
        return jnp.issubdtype(jnp.dtype(dtype), jnp.floating)
    except TypeError:
        return False


def precision_name(precision: Precision | None) -> str | None:
    """The name that `jax.default_matmul_precision` takes. A pair of precisions gives the higher."""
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
