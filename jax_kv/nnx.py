"""The attention layer for Flax NNX."""

import functools
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_kv.backends.protocol import Implementation
from jax_kv.cache import CacheOptions, KVCache
from jax_kv.layers import attention as _layer
from jax_kv.layers.rope import RoPE

__all__ = ["CachedAttention"]


class CachedAttention(nnx.Module):
    """Causal self-attention over a `KVCache`, which goes in and comes out: the module holds no state.

    The parameters `query`, `key`, `value` and `out` are those of `flax.nnx.MultiHeadAttention`.

    Args:
        in_features: The width of the input and the output.
        num_heads: Query heads.
        num_kv_heads: Key and value heads. Default: `num_heads`.
        head_dim: Default: `in_features // num_heads`.
        rope: Rotates queries and keys to their positions.
        scale: As in `attend`, like `window` and `softcap`.
        qk_norm: Puts each query and key head through an RMS norm, before `rope`.
        use_bias: Whether the four projections have a bias.
        dtype: The dtype of the computation. Default: that of the input and the parameters together.
        param_dtype: The dtype of the parameters.
        implementation: As in `attend`, for calls with a cache. Calls without one run on XLA.
        rngs: For the initial parameters.
    """

    def __init__(
        self,
        in_features: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        rope: RoPE | None = None,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        qk_norm: bool = False,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._attention = attention = _layer.Attention.create(
            in_features,
            num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            rope=rope,
            scale=scale,
            window=window,
            softcap=softcap,
            implementation=implementation,
        )
        self._cache_dtype = param_dtype if dtype is None else dtype
        common: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        linear = functools.partial(nnx.LinearGeneral, use_bias=use_bias, **common)
        heads, kv_heads = (num_heads, attention.head_dim), (attention.num_kv_heads, attention.head_dim)
        self.query = linear(in_features=in_features, out_features=heads)
        self.key = linear(in_features=in_features, out_features=kv_heads)
        self.value = linear(in_features=in_features, out_features=kv_heads)
        self.out = linear(
            in_features=heads, out_features=in_features, axis=(-2, -1), dot_general=_layer.dot_general
        )
        self.query_norm = nnx.data(nnx.RMSNorm(attention.head_dim, **common) if qk_norm else None)
        self.key_norm = nnx.data(nnx.RMSNorm(attention.head_dim, **common) if qk_norm else None)

    def init_cache(self, batch_size: int, capacity: int, **create_options: Unpack[CacheOptions]) -> KVCache:
        """An empty cache for this layer, in its dtype by default. The options are `KVCache.create`'s."""
        return self._attention.init_cache(batch_size, capacity, self._cache_dtype, create_options)

    def __call__(
        self,
        x: ArrayLike,
        cache: KVCache | None,
        *,
        mask: ArrayLike | None = None,
        layer: ArrayLike | None = None,
    ) -> tuple[jax.Array, KVCache | None]:
        """Attends from `x` `[B, T, in_features]`, and returns the output and the cache with `x` added.

        Pass `cache=None` to train. `mask` and `layer` are as in `attend`.
        """
        return self._attention(self, x, cache, mask, layer)
