"""The attention layer for Flax NNX."""

import copy
import dataclasses
import inspect
from typing import Generic, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PrecisionLike
from jax.typing import DTypeLike

from jax_kv.backends import Implementation
from jax_kv.flax_base import Initializer, LayerBase, check_parameter_options, lecun_normal, project
from jax_kv.layer import Attention, Precision
from jax_kv.rope import RoPE

__all__ = ["CachedAttention"]

_Value = TypeVar("_Value")


class _Setting(Generic[_Value]):
    """An attribute of a layer that reads and replaces the field of that name in its `Attention`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, layer: "CachedAttention | None", owner: type | None = None) -> _Value:
        return cast(_Value, self) if layer is None else getattr(layer._attention, self.name)

    def __set__(self, layer: "CachedAttention", value: _Value) -> None:
        fields = vars(layer._attention).copy()
        fields[self.name] = value
        layer._attention = Attention(**fields)


class CachedAttention(LayerBase, nnx.Module):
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
        qk_norm: Puts each query and key head through an RMS norm, before `rope`. Flax's `normalize_qk` is a
            layer norm, so its weights do not carry over.
        use_bias: Whether the four projections have a bias.
        dtype: The dtype of the computation. Default: promoted from the input and the parameters. With a
            cache of another dtype, attention runs in the cache's.
        param_dtype: The dtype of the parameters.
        precision: The precision of the projections and of the attention's own products. Given a pair,
            attention takes the higher.
        kernel_init: For the kernels. Like the other initialisers, it may carry a partitioning annotation.
        out_kernel_init: For the kernel of `out`. Default: `kernel_init`.
        bias_init: For the four biases. That of `out` has one axis, so an annotation may name only one.
        implementation: As in `attend`, for calls with a cache. Other calls run on XLA.
        rngs: For the initial parameters.
    """

    query: nnx.LinearGeneral
    key: nnx.LinearGeneral
    value: nnx.LinearGeneral
    out: nnx.LinearGeneral

    rope = _Setting[RoPE | None]()
    scale = _Setting[float | None]()
    window = _Setting[int | None]()
    softcap = _Setting[float | None]()
    implementation = _Setting[Implementation | None]()

    # `nnx.capture` and `nnx.tabulate` see a method only if it is in the class's own body.
    __call__ = LayerBase.__call__
    append = LayerBase.append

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
        settings = Attention.create(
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

        def make_projection(
            inputs: tuple[int, ...], outputs: tuple[int, ...], init: Initializer
        ) -> nnx.LinearGeneral:
            return nnx.LinearGeneral(
                inputs,
                outputs,
                axis=tuple(range(-len(inputs), 0)),
                use_bias=use_bias,
                dtype=dtype,
                param_dtype=param_dtype,
                kernel_init=cast(nnx.Initializer, init),
                bias_init=cast(nnx.Initializer, bias_init),
                precision=cast(PrecisionLike, precision),
                dot_general=project,
                rngs=rngs,
            )

        def make_norm() -> nnx.RMSNorm:
            return nnx.RMSNorm(settings.head_dim, dtype=dtype, param_dtype=param_dtype, rngs=rngs)

        self._attention = settings
        self._dtype = param_dtype if dtype is None else dtype
        self.query = make_projection((in_features,), (num_heads, settings.head_dim), kernel_init)
        self.key = make_projection((in_features,), (settings.num_kv_heads, settings.head_dim), kernel_init)
        self.value = make_projection((in_features,), (settings.num_kv_heads, settings.value_dim), kernel_init)
        self.out = make_projection(
            (num_heads, settings.value_dim), (settings.out_features,), out_kernel_init or kernel_init
        )
        self.query_norm = nnx.data(make_norm() if qk_norm else None)
        self.key_norm = nnx.data(make_norm() if qk_norm else None)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED_OPTIONS:
            raise AttributeError(
                f"{name} is built into a CachedAttention's projections and norms, so it cannot be assigned. "
                f"Make a new layer with {name}=, and copy the parameters that fit with nnx.update."
            )
        super().__setattr__(name, value)

    def _settings(self) -> Attention:
        return self._attention

    def _cache_dtype(self) -> DTypeLike:
        return self._dtype


# Every option but the `_Setting`s is built into the projections and norms.
_FIXED_OPTIONS = {
    name
    for name in inspect.signature(CachedAttention.__init__).parameters
    if name not in ("self", "rngs") and not isinstance(getattr(CachedAttention, name, None), _Setting)
}


def settings_of(layer: CachedAttention) -> Attention:
    """For the decoder. As a method, this would be part of the public class."""
    return layer._attention


def with_window(layer: CachedAttention, window: int) -> CachedAttention:
    """A layer with another window and the very same modules, so that what a call changes in them is kept."""
    other = copy.copy(layer)
    vars(other)["_attention"] = dataclasses.replace(layer._attention, window=window)
    return other
