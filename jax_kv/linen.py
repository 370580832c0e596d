"""The attention layer for Flax linen."""

import dataclasses
from typing import Any, Unpack, cast

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jax_kv import layer as _layer
from jax_kv.attention.attend import CacheOrNone
from jax_kv.backends.base import Implementation
from jax_kv.cache import CacheOptions, KVCache
from jax_kv.checks import Values
from jax_kv.flax_options import Initializer, Precision, check_parameter_options, lecun_normal
from jax_kv.rope import RoPE

__all__ = ["CachedAttention"]


class CachedAttention(nn.Module):
    """The twin of `jax_kv.nnx.CachedAttention`, with the same arguments, parameters and results.

    The parameters match those of `flax.linen.MultiHeadDotProductAttention`. The cache is an argument and a
    result, not a variable collection, so nothing has to be mutable.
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

    def __post_init__(self) -> None:
        self._attention()  # Wrong options are refused here, not at the first call.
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
        attention = self._attention()
        common: dict[str, Any] = {"dtype": self.dtype, "param_dtype": self.param_dtype}

        def dense(
            inputs: tuple[int, ...], outputs: tuple[int, ...], init: Initializer, **options: Any
        ) -> nn.DenseGeneral:
            return nn.DenseGeneral(
                features=outputs,
                axis=tuple(range(-len(inputs), 0)),
                use_bias=self.use_bias,
                kernel_init=_reshaped(init, inputs + outputs),
                bias_init=_reshaped(self.bias_init, outputs),
                precision=cast(Any, self.precision),
                **common,
                **options,
            )

        width = (self.in_features,)
        heads = self.num_heads
        kv_heads = attention.num_kv_heads
        self.query = dense(width, (heads, attention.head_dim), self.kernel_init)
        self.key = dense(width, (kv_heads, attention.head_dim), self.kernel_init)
        self.value = dense(width, (kv_heads, attention.value_dim), self.kernel_init)
        self.out = dense(
            (heads, attention.value_dim),
            (attention.out_features,),
            self.out_kernel_init or self.kernel_init,
            dot_general=_layer.dot_general,
        )
        self.query_norm = nn.RMSNorm(**common) if self.qk_norm else None
        self.key_norm = nn.RMSNorm(**common) if self.qk_norm else None

    @nn.nowrap
    def init_cache(self, batch_size: int, capacity: int, **create_options: Unpack[CacheOptions]) -> KVCache:
        """An empty cache for this layer, with `KVCache.create`'s options. It needs no parameters."""
        dtype = self.param_dtype if self.dtype is None else self.dtype
        return self._attention().init_cache(batch_size, capacity, dtype, create_options)

    def __call__(
        self,
        x: ArrayLike,
        cache: CacheOrNone,
        *,
        positions: Values | None = None,
        mask: ArrayLike | None = None,
        layer: ArrayLike | None = None,
        causal: bool = True,
        chunk_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        cu_seqlens: Values | None = None,
        alibi_slopes: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        batch_invariant: bool = False,
        append: bool = True,
    ) -> tuple[jax.Array, CacheOrNone]:
        """As `jax_kv.nnx.CachedAttention.__call__`. Pass `cache=None` to `init`, and to train."""
        if append is False:
            self._init_all_parameters()
        return self._attention()(
            self,
            x,
            cache,
            positions=positions,
            mask=mask,
            layer=layer,
            causal=causal,
            chunk_mask=chunk_mask,
            segment_ids=segment_ids,
            cu_seqlens=cu_seqlens,
            alibi_slopes=alibi_slopes,
            sinks=sinks,
            batch_invariant=batch_invariant,
            append=append,
        )

    def append(
        self,
        x: ArrayLike,
        cache: KVCache,
        *,
        positions: Values | None = None,
        mask: ArrayLike | None = None,
        layer: ArrayLike | None = None,
    ) -> KVCache:
        """As `jax_kv.nnx.CachedAttention.append`, through `apply(variables, x, cache, method="append")`."""
        self._init_all_parameters()
        return self._attention().append(self, x, cache, positions, mask, layer)

    @nn.nowrap
    def _init_all_parameters(self) -> None:
        """linen creates a parameter when it is first used, and a call that only reads or stores uses half."""
        if self.is_initializing():
            self._attention()(self, jnp.zeros((1, 0, self.in_features), self.param_dtype), None)

    @nn.nowrap
    def _attention(self) -> _layer.Attention:
        return _layer.Attention.create(
            self.in_features,
            self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            rope=self.rope,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            implementation=self.implementation,
            value_dim=self.value_dim,
            out_features=self.out_features,
            precision=self.precision,
        )


def _reshaped(init: Initializer, shape: tuple[int, ...]) -> Initializer:
    """`init`, with its result in the parameter's own shape.

    `DenseGeneral` asks for a flattened array, to which it would apply a partitioning annotation's axes.
    """
    return lambda *arguments: jax.tree.map(lambda array: jnp.reshape(array, shape), init(*arguments))
