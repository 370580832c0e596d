"""The decoder's weights, and the small functions that apply them.

They are plain dataclasses, which JAX flattens in C++. A tree of modules is flattened in Python, at every
call of a compiled step.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_kv.layers.attention import dot_general

_FEW_ROWS = 64  # Up to this many, the rows of a product's small operand make better columns on a CPU.


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left @ right.T`. Unless it is of two matrices and gives float32, a CPU converts bfloat16 first."""
    return dot_general(left, right, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


def _kernel_first(rows: jax.Array, kernel: jax.Array) -> jax.Array:
    """A CPU repacks the right operand at every call, but reads the left where it lies."""
    return jax.lax.optimization_barrier(_product(kernel, rows)).T


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Linear:
    """Every product with a weight matrix. It lies as in a checkpoint, so an embedding can be the head."""

    kernel: jax.Array  # [outputs, inputs]
    bias: jax.Array | None = None

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        """From `[B, T, inputs]`, whose inputs may be split into heads, to `[B, T, outputs]`."""
        batch, tokens = x.shape[:2]
        rows = x.reshape(batch, tokens, -1).reshape(batch * tokens, -1)  # An explicit mesh needs two steps.
        y = (
            _product(rows, self.kernel)
            if len(rows) > _FEW_ROWS
            else jax.lax.platform_dependent(rows, self.kernel, cpu=_kernel_first, default=_product)
        )
        if self.bias is not None:
            y += self.bias.astype(jnp.float32)[None]
        return y.astype(dtype or x.dtype).reshape(batch, tokens, -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    """A norm over the last axis, computed in float32. `kind` is as `Family.norm`."""

    scale: jax.Array
    bias: jax.Array | None
    kind: str = dataclasses.field(metadata={"static": True})
    epsilon: float = dataclasses.field(metadata={"static": True})

    def __call__(self, x: jax.Array) -> jax.Array:
        def widen(vector: jax.Array) -> jax.Array:
            return jax.lax.broadcast_to_rank(vector.astype(jnp.float32), x.ndim)

        y = x.astype(jnp.float32)
        if self.kind == "layer":
            y -= y.mean(axis=-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(axis=-1, keepdims=True) + self.epsilon)
        y *= 1 + widen(self.scale) if self.kind == "rms_offset" else widen(self.scale)
        return (y if self.bias is None else y + widen(self.bias)).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Block:
    """One layer, in the order of use. Its attention's share fits `jax_kv.layers.attention.Projections`."""

    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    out: Linear
    attention_post_norm: Norm | None
    mlp_norm: Norm
    gate: Linear | None
    up: Linear
    down: Linear
    mlp_post_norm: Norm | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Weights:
    embedding: jax.Array  # [vocab, features]
    blocks: tuple[Block, ...]
    final_norm: Norm
    head: Linear | None  # None: the embedding is the head.
