"""The NNX modules of a decoder. Their attributes' names are public: they make the parameters' paths."""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jax_kv.cache import KVCache, spec_of
from jax_kv.models import products
from jax_kv.models.config import ACTIVATIONS, Config
from jax_kv.nnx import CachedAttention, settings_of, with_settings
from jax_kv.rope import RoPE

_ZEROS = jax.nn.initializers.zeros


class Norm(nnx.Module):
    """A norm over the last axis, computed in float32. `kind` is as `Family.norm`."""

    def __init__(self, features: int, config: Config, dtype: np.dtype) -> None:
        self.kind = config.family.norm
        self.epsilon = config.epsilon
        self.scale = nnx.Param(jnp.zeros(features, dtype))
        self.bias = nnx.data(nnx.Param(jnp.zeros(features, dtype)) if self.kind == "layer" else None)

    def __call__(self, x: Array) -> Array:
        scale = _as_float32_of_rank(self.scale, x.ndim)
        y = x.astype(jnp.float32)
        if self.kind == "layer":
            y -= y.mean(axis=-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(axis=-1, keepdims=True) + self.epsilon)
        y *= 1 + scale if self.kind == "rms_offset" else scale
        return (y if self.bias is None else y + _as_float32_of_rank(self.bias, x.ndim)).astype(x.dtype)


class Linear(nnx.Module):
    """Its kernel is `[outputs, inputs]`, as in a checkpoint: a CPU decodes up to twice as fast that way."""

    def __init__(self, inputs: int, outputs: int, dtype: np.dtype, use_bias: bool) -> None:
        self.kernel = nnx.Param(jnp.zeros((outputs, inputs), dtype))
        self.bias = nnx.data(nnx.Param(jnp.zeros(outputs, dtype)) if use_bias else None)
        self.product = products.adaptable_outputs_first

    def __call__(self, x: Array) -> Array:
        """The result is float32."""
        y = self.product(x, self.kernel[...])
        return y if self.bias is None else y + _as_float32_of_rank(self.bias, y.ndim)


def _as_float32_of_rank(vector: nnx.Param, rank: int) -> Array:
    return jax.lax.broadcast_to_rank(vector[...].astype(jnp.float32), rank)


class MLP(nnx.Module):
    def __init__(self, config: Config, dtype: np.dtype) -> None:
        width = config.attention.in_features
        inner = config.mlp_features
        linear = functools.partial(Linear, dtype=dtype, use_bias=config.mlp_bias)
        self.activation = config.activation
        self.gate = nnx.data(None if config.family.names.gate is None else linear(width, inner))
        self.up = linear(width, inner)
        self.down = linear(inner, width)

    def __call__(self, x: Array) -> Array:
        activation = ACTIVATIONS[self.activation]
        up = self.up(x).astype(x.dtype)
        inner = activation(up) if self.gate is None else activation(self.gate(x).astype(x.dtype)) * up
        return self.down(inner).astype(x.dtype)


class Block(nnx.Module):
    """One layer: attention and then an MLP, each added to its input."""

    def __init__(self, config: Config, window: int | None, rope: RoPE | None, dtype: np.dtype) -> None:
        names = config.family.names
        width = config.attention.in_features
        self.parallel_residual = config.parallel_residual
        self.attention_norm = Norm(width, config, dtype)
        self.attention = _attention(config, window, rope, dtype)
        self.attention_post_norm = nnx.data(Norm(width, config, dtype) if names.attention_post_norm else None)
        self.mlp_norm = Norm(width, config, dtype)
        self.mlp = MLP(config, dtype)
        self.mlp_post_norm = nnx.data(Norm(width, config, dtype) if names.mlp_post_norm else None)

    def __call__(
        self, x: Array, cache: KVCache | None, *, layer: ArrayLike | None = None, **form: Any
    ) -> tuple[Array, KVCache | None]:
        """`form` holds the options of `attend` that the model was called with."""
        attended, cache = self.attend(x, cache, layer=layer, **form)
        return self.feed_forward(x, attended), cache

    def attend(self, x: Array, cache: KVCache | None, **options: Any) -> tuple[Array, KVCache | None]:
        """The attention half of the layer, with its residual."""
        attention = self.attention
        if isinstance(attention, CachedAttention):
            settings = settings_of(attention)
            window = window_of(self, cache)
            if window != settings.window:
                attention = with_settings(attention, dataclasses.replace(settings, window=window))
        y, cache = attention(self.attention_norm(x), cache, **options)
        return x + (y if self.attention_post_norm is None else self.attention_post_norm(y)), cache

    def feed_forward(self, x: Array, attended: Array) -> Array:
        """The MLP half of the layer, from the layer's input `x` and the output of `attend`."""
        y = self.mlp(self.mlp_norm(x if self.parallel_residual else attended))
        return attended + (y if self.mlp_post_norm is None else self.mlp_post_norm(y))


def window_of(block: Block, cache: KVCache | None) -> int | None:
    """A layer's window, which a ring narrows to its capacity."""
    attention = getattr(block, "attention", None)  # Users may have put modules of their own here.
    window = attention.window if isinstance(attention, CachedAttention) else None
    if cache is None or not spec_of(cache).ring:
        return window
    return min(window or cache.capacity, cache.capacity)


class Modules(NamedTuple):
    """All of a decoder's modules, by the names of its attributes."""

    embedding: nnx.Embed
    layers: nnx.List[Block]
    final_norm: Norm
    head: Linear | None  # None: the embedding is the head.


@functools.lru_cache(maxsize=32)
def blank_modules(config: Config, dtype: np.dtype) -> Modules:
    """The modules with a `jax.ShapeDtypeStruct` for each array. They are shared, so copy before changing."""
    width = config.attention.in_features
    vocab = config.vocab_size

    def embedding() -> nnx.Embed:
        module = nnx.Embed(vocab, width, param_dtype=dtype, embedding_init=_ZEROS, rngs=nnx.Rngs(0))
        module.dtype = None  # So that it follows its table, if that is cast.
        return module

    @functools.cache
    def block(window: int | None, rope: RoPE | None) -> Block:
        return jax.eval_shape(lambda: Block(config, window, rope, dtype))

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return Modules(
            embedding=jax.eval_shape(embedding),
            layers=nnx.List(map(block, config.windows, config.ropes)),
            final_norm=jax.eval_shape(lambda: Norm(width, config, dtype)),
            head=None if config.tied_head else jax.eval_shape(lambda: Linear(width, vocab, dtype, False)),
        )


def paths_of(modules: Modules) -> list[tuple[str, ...]]:
    """The path of each leaf's parameter, such as `("layers", "3", "mlp", "up", "kernel")`."""
    params, _ = jax.tree.flatten_with_path(modules, is_leaf=lambda node: isinstance(node, nnx.Param))
    return [tuple(jax.tree_util.keystr(path, simple=True, separator="/").split("/")) for path, _ in params]


def _attention(config: Config, window: int | None, rope: RoPE | None, dtype: np.dtype) -> CachedAttention:
    settings = config.attention
    attention = CachedAttention(
        settings.in_features,
        settings.num_heads,
        num_kv_heads=settings.num_kv_heads,
        head_dim=settings.head_dim,
        rope=rope,
        scale=settings.scale,
        window=window,
        softcap=settings.softcap,
        use_bias=config.qkv_bias,
        param_dtype=dtype,
        kernel_init=_ZEROS,
        implementation=settings.implementation,
        rngs=nnx.Rngs(0),
    )
    attention.out.dot_general = products.adaptable
    if config.qkv_bias and not config.out_bias:
        attention.out.use_bias = False
        attention.out.bias = nnx.data(None)
    if config.family.names.query_norm:
        attention.query_norm = cast(Any, Norm(settings.head_dim, config, dtype))
        attention.key_norm = cast(Any, Norm(settings.head_dim, config, dtype))
    return attention
