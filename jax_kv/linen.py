"""The attention layer for Flax linen."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.typing import PrecisionLike
from jax.typing import DTypeLike

from jax_kv.backends import Implementation
from jax_kv.flax_base import Initializer, LayerBase, check_parameter_options, lecun_normal, project
from jax_kv.layer import Attention, Precision
from jax_kv.rope import RoPE

__all__ = ["CachedAttention"]


class CachedAttention(LayerBase, nn.Module):
    """The twin of `jax_kv.nnx.CachedAttention`, with the same arguments, parameters and results.

    The parameters match those of `flax.linen.MultiHeadDotProductAttention`. The cache is an argument and a
    result, not a variable collection, so nothing has to be mutable. `init` creates every parameter, whichever
    method it runs, and `init_cache` needs none. From outside a module, call `apply` with `method="append"` to
    run `append`. Partitioning annotations need a mesh with automatic axes.
    """

    in_features: int
    num_heads: int
    _: dataclasses.KW_ONLY
    num_kv_heads: int | None = None
    head_dim: int | None = None
    value_dim: int | None = None
    out_features: int | None = None
    rope: RoPE | None = None
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    qk_norm: bool = False
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: Precision | None = None
    kernel_init: Initializer = lecun_normal
    out_kernel_init: Initializer | None = None
    bias_init: Initializer = jax.nn.initializers.zeros
    implementation: Implementation | None = None

    # linen wraps a method, so that it can be intercepted and named, only if it is in the class's own body.
    __call__ = LayerBase.__call__
    append = LayerBase.append

    def __post_init__(self) -> None:
        self._settings()  # Wrong options are refused here, not at the first call.
        check_parameter_options(
            use_bias=self.use_bias,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            kernel_init=self.kernel_init,
            out_kernel_init=self.out_kernel_init,
            bias_init=self.bias_init,
        )
        super().__post_init__()

    def setup(self) -> None:
        def make_projection(
            inputs: tuple[int, ...], outputs: tuple[int, ...], init: Initializer
        ) -> nn.DenseGeneral:
            return nn.DenseGeneral(
                features=outputs,
                axis=tuple(range(-len(inputs), 0)),
                use_bias=self.use_bias,
                dtype=self.dtype,
                param_dtype=self.param_dtype,
                kernel_init=_reshape_result(init, inputs + outputs),
                bias_init=_reshape_result(self.bias_init, outputs),
                precision=cast(PrecisionLike, self.precision),
                dot_general=project,
            )

        def make_norm() -> nn.RMSNorm:
            return nn.RMSNorm(dtype=self.dtype, param_dtype=self.param_dtype)

        settings = self._settings()
        width = (self.in_features,)
        init = self.kernel_init
        self.query = make_projection(width, (self.num_heads, settings.head_dim), init)
        self.key = make_projection(width, (settings.num_kv_heads, settings.head_dim), init)
        self.value = make_projection(width, (settings.num_kv_heads, settings.value_dim), init)
        self.out = make_projection(
            (self.num_heads, settings.value_dim), (settings.out_features,), self.out_kernel_init or init
        )
        self.query_norm = make_norm() if self.qk_norm else None
        self.key_norm = make_norm() if self.qk_norm else None

    @nn.nowrap
    def _settings(self) -> Attention:
        names = (field.name for field in dataclasses.fields(Attention))
        return Attention.create(**{name: getattr(self, name) for name in names})

    @nn.nowrap
    def _cache_dtype(self) -> DTypeLike:
        return self.param_dtype if self.dtype is None else self.dtype

    @nn.nowrap
    def _create_all_parameters(self) -> None:
        """linen creates a parameter when it is first used, and a call that only reads or stores uses half."""
        if self.is_initializing():
            LayerBase.__call__(self, jnp.zeros((1, 0, self.in_features), self.param_dtype), None)


def _reshape_result(init: Initializer, shape: tuple[int, ...]) -> nn.initializers.Initializer:
    """`init`, with its result in the parameter's own shape.

    `DenseGeneral` asks for a flattened array, to which it would apply a partitioning annotation's axes.
    """
    return lambda *arguments: jax.tree.map(lambda array: jnp.reshape(array, shape), init(*arguments))
