"""The attention layer for Flax linen."""

import dataclasses
import functools
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jax_kv.backends.protocol import Implementation
from jax_kv.cache import CacheOptions, KVCache
from jax_kv.layers import attention as _layer
from jax_kv.layers.rope import RoPE

__all__ = ["CachedAttention"]


class CachedAttention(nn.Module):
    """The twin of `jax_kv.nnx.CachedAttention`, with the same arguments, parameters and results.

    The parameters are those of `flax.linen.MultiHeadDotProductAttention`. The cache is an argument and a
    result, not a variable collection, so nothing has to be mutable.
    """

    in_features: int
    num_heads: int
    _: dataclasses.KW_ONLY
    num_kv_heads: int | None = None
    head_dim: int | None = None
    rope: RoPE | None = None
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    qk_norm: bool = False
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    implementation: Implementation | None = None

    def __post_init__(self) -> None:
        self._attention()  # Wrong options are refused here, not at the first call.
        super().__post_init__()

    def setup(self) -> None:
        attention = self._attention()
        common: dict[str, Any] = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        dense = functools.partial(nn.DenseGeneral, use_bias=self.use_bias, **common)
        self.query = dense(features=(self.num_heads, attention.head_dim))
        self.key = dense(features=(attention.num_kv_heads, attention.head_dim))
        self.value = dense(features=(attention.num_kv_heads, attention.head_dim))
        self.out = dense(features=self.in_features, axis=(-2, -1), dot_general=_layer.dot_general)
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
        cache: KVCache | None,
        *,
        mask: ArrayLike | None = None,
        layer: ArrayLike | None = None,
    ) -> tuple[jax.Array, KVCache | None]:
        """As `jax_kv.nnx.CachedAttention.__call__`. Pass `cache=None` to `init`, and to train."""
        return self._attention()(self, x, cache, mask, layer)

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
        )
