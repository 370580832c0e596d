"""The attention layer for Flax NNX."""

import copy
import dataclasses
import functools
from typing import Any, Generic, TypeVar, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_kv import layer as _layer
from jax_kv.attention.attend import CacheOrNone
from jax_kv.backends.base import Implementation
from jax_kv.cache import CacheOptions, KVCache
from jax_kv.checks import Values
from jax_kv.flax_options import Initializer, Precision, check_parameter_options, lecun_normal
from jax_kv.rope import RoPE

__all__ = ["CachedAttention"]

_Value = TypeVar("_Value")

# The options that are built into a layer's projections and norms.
_FIXED_OPTIONS = frozenset(
    {
        "in_features",
        "num_heads",
        "num_kv_heads",
        "head_dim",
        "value_dim",
        "out_features",
        "qk_norm",
        "use_bias",
        "dtype",
        "param_dtype",
        "precision",
        "kernel_init",
        "out_kernel_init",
        "bias_init",
    }
)


class _Setting(Generic[_Value]):
    """An attribute of a layer that reads and replaces the field of that name in its `Attention`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, layer: "CachedAttention | None", owner: type | None = None) -> _Value:
        setting: Any = self if layer is None else getattr(layer._attention, self.name)
        return setting

    def __set__(self, layer: "CachedAttention", value: _Value) -> None:
        change: dict[str, Any] = {self.name: value}
        layer._attention = dataclasses.replace(layer._attention, **change)


class CachedAttention(nnx.Module):
    """Attention over a `KVCache`, which goes in and comes out: the module holds no state.

    The parameters `query`, `key`, `value` and `out` are those of `flax.nnx.MultiHeadAttention`.
    `rope`, `scale`, `window`, `softcap` and `implementation` are attributes, which may be assigned.

    Args:
        in_features: The width of the input.
        num_heads: Query heads.
        num_kv_heads: Key and value heads. Default: `num_heads`.
        head_dim: Default: `in_features // num_heads`.
        value_dim: The width of each value head. Default: `head_dim`.
        out_features: The width of the output. Default: `in_features`.
        rope: Rotates queries and keys to their positions.
        scale: As in `attend`, like `window` and `softcap`.
        qk_norm: Puts each query and key head through an RMS norm, before `rope`.
        use_bias: Whether the four projections have a bias.
        dtype: The dtype of the computation. Default: promoted from the input and the parameters.
        param_dtype: The dtype of the parameters.
        precision: The precision of the projections and of the attention's own products.
        kernel_init: For the kernels. Like the other initialisers, it may carry a partitioning annotation.
        out_kernel_init: For the kernel of `out`. Default: `kernel_init`.
        bias_init: For the four biases.
        implementation: As in `attend`, for calls with a cache. Other calls run on XLA.
        rngs: For the initial parameters.
    """

    rope = _Setting[RoPE | None]()
    scale = _Setting[float | None]()
    window = _Setting[int | None]()
    softcap = _Setting[float | None]()
    implementation = _Setting[Implementation | None]()

    def __init__(
        self,
        in_features: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        value_dim: int | None = None,
        out_features: int | None = None,
        rope: RoPE | None = None,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        qk_norm: bool = False,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision | None = None,
        kernel_init: Initializer = lecun_normal,
        out_kernel_init: Initializer | None = None,
        bias_init: Initializer = jax.nn.initializers.zeros,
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
            value_dim=value_dim,
            out_features=out_features,
            precision=precision,
        )
        check_parameter_options(
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            out_kernel_init=out_kernel_init,
            bias_init=bias_init,
        )
        if not hasattr(rngs, "params"):
            raise TypeError(
                f"rngs must be an nnx.Rngs that serves parameters, such as nnx.Rngs(0), got {rngs!r}."
            )
        self._cache_dtype = param_dtype if dtype is None else dtype
        common: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        options: dict[str, Any] = {
            "use_bias": use_bias,
            "kernel_init": kernel_init,
            "bias_init": bias_init,
            "precision": precision,
        }
        linear = functools.partial(nnx.LinearGeneral, **options, **common)
        self.query = linear(in_features=in_features, out_features=(num_heads, attention.head_dim))
        self.key = linear(in_features=in_features, out_features=(attention.num_kv_heads, attention.head_dim))
        self.value = linear(
            in_features=in_features, out_features=(attention.num_kv_heads, attention.value_dim)
        )
        self.out = linear(
            in_features=(num_heads, attention.value_dim),
            out_features=attention.out_features,
            axis=(-2, -1),
            kernel_init=out_kernel_init or kernel_init,
            dot_general=_layer.dot_general,
        )
        self.query_norm = nnx.data(nnx.RMSNorm(attention.head_dim, **common) if qk_norm else None)
        self.key_norm = nnx.data(nnx.RMSNorm(attention.head_dim, **common) if qk_norm else None)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED_OPTIONS:
            raise AttributeError(
                f"{name} is built into a CachedAttention's projections and norms, so it cannot be assigned. "
                f"Make a new layer with {name}=, and copy the parameters that fit with nnx.update."
            )
        super().__setattr__(name, value)

    def init_cache(self, batch_size: int, capacity: int, **create_options: Unpack[CacheOptions]) -> KVCache:
        """An empty cache for this layer, in its dtype by default. The options are `KVCache.create`'s."""
        return self._attention.init_cache(batch_size, capacity, self._cache_dtype, create_options)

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
        """Attends from `x` `[B, T, in_features]`, and returns the output and the cache with `x` added.

        Pass `cache=None` to train. With `append=False` no key or value is computed or stored, and the real
        tokens stand at their row's last positions. `rope` rotates each token to the position that `attend`
        gives it, or to `positions`, int `[B, T]` or `[T]`. The other arguments are `attend`'s.
        """
        return self._attention(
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
        """Projects `x` and stores its keys and values as a call would, but attends to nothing."""
        return self._attention.append(self, x, cache, positions, mask, layer)


# The decoder's access to a layer's settings. As methods, these would be part of the public class.


def settings_of(layer: CachedAttention) -> _layer.Attention:
    return layer._attention


def with_settings(layer: CachedAttention, settings: _layer.Attention) -> CachedAttention:
    """A copy of `layer` for one call, with other settings and the same parameters."""
    twin = copy.copy(layer)
    vars(twin)["_attention"] = settings
    return twin
