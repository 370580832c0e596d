"""The NNX modules of a decoder, and their products with weight matrices.

The names of the modules' attributes are public: they make the parameters' paths.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jax_kv import checks
from jax_kv.cache import KVCache
from jax_kv.cache.chunk import Chunk
from jax_kv.flax_base import ProductOptions, dot_general, project
from jax_kv.models.config import ACTIVATIONS, Config
from jax_kv.nnx import CachedAttention, with_window
from jax_kv.one_row import add_zero_row, run_as_two_rows
from jax_kv.rope import RoPE

_ZEROS = jax.nn.initializers.zeros


class Products(NamedTuple):
    """How the modules multiply by their kernels. `forward.run` says which of the two kinds runs when."""

    inputs_first: Callable[..., Array]  # The `dot_general` of the attention's projections.
    outputs_first: Callable[[Array, Array], Array]  # That of a `Linear`.


class Modules(NamedTuple):
    """All of a decoder's modules, by the names of its attributes."""

    embedding: nnx.Embed
    layers: nnx.List["Block"]
    final_norm: "Norm"
    head: "Linear | None"  # None: the embedding is the head.


class Block(nnx.Module):
    """One layer: attention and then an MLP, each added to its input."""

    def __init__(
        self, config: Config, window: int | None, rope: RoPE | None, dtype: np.dtype, products: Products
    ) -> None:
        names = config.family.names
        width = config.attention.in_features
        self.parallel_residual = config.parallel_residual
        self.attention_norm = Norm(width, config, dtype)
        self.attention = _make_attention(config, window, rope, dtype, products)
        self.attention_post_norm = nnx.data(Norm(width, config, dtype) if names.attention_post_norm else None)
        self.mlp_norm = Norm(width, config, dtype)
        self.mlp = MLP(config, dtype, products)
        self.mlp_post_norm = nnx.data(Norm(width, config, dtype) if names.mlp_post_norm else None)

    def __call__(self, x: Array, cache: KVCache | None, **options: object) -> tuple[Array, KVCache | None]:
        """The options are those of a `CachedAttention`'s call."""
        attention: Callable[..., tuple[Array, KVCache | None]] = fit_window(self.attention, cache)
        attended, cache = attention(self.attention_norm(x), cache, **options)
        return self.feed_forward(x, attended), cache

    def feed_forward(self, x: Array, attended: Array, last_of: Chunk | None = None) -> Array:
        """The rest of the layer, from its input and the attention's output.

        Given a chunk as `last_of`, it is computed only for each row's last real token.
        """
        if self.attention_post_norm is not None:
            attended = self.attention_post_norm(attended)
        residual = x + attended
        if last_of is not None:
            x = last_of.last_real(x)
            residual = last_of.last_real(residual)
        y = self.mlp(self.mlp_norm(x if self.parallel_residual else residual))
        if self.mlp_post_norm is not None:
            y = self.mlp_post_norm(y)
        return residual + y


def fit_window(attention: CachedAttention, cache: KVCache | None) -> CachedAttention:
    """`attention`, or if its window is wider than a ring, a copy with the ring's capacity as its window."""
    if cache is None or not cache.ring or not isinstance(attention, CachedAttention):
        return attention
    if attention.window is None or attention.window <= cache.capacity:
        return attention
    return with_window(attention, cache.capacity)


class MLP(nnx.Module):
    def __init__(self, config: Config, dtype: np.dtype, products: Products) -> None:
        width = config.attention.in_features
        inner = config.mlp_features
        linear = functools.partial(Linear, dtype=dtype, products=products, use_bias=config.mlp_bias)
        self.activation = config.activation
        self.gate = nnx.data(None if config.family.names.gate is None else linear(width, inner))
        self.up = linear(width, inner)
        self.down = linear(inner, width)

    def __call__(self, x: Array) -> Array:
        activation = ACTIVATIONS[self.activation]
        up = self.up(x).astype(x.dtype)
        inner = activation(up) if self.gate is None else activation(self.gate(x).astype(x.dtype)) * up
        return self.down(inner).astype(x.dtype)


class Linear(nnx.Module):
    """Its kernel is `[outputs, inputs]`, as in a checkpoint: a CPU decodes up to twice as fast that way."""

    def __init__(
        self, inputs: int, outputs: int, dtype: np.dtype, products: Products, use_bias: bool
    ) -> None:
        self.kernel = nnx.Param(jnp.zeros((outputs, inputs), dtype))
        self.bias = nnx.data(nnx.Param(jnp.zeros(outputs, dtype)) if use_bias else None)
        self.product = products.outputs_first

    def __call__(self, x: Array) -> Array:
        """The result is float32."""
        y = self.product(x, self.kernel[...])
        return y if self.bias is None else y + _as_float32_of_rank(self.bias, y.ndim)


class Norm(nnx.Module):
    """A norm over the last axis, computed in float32. `kind` is as `Family.norm`."""

    def __init__(self, features: int, config: Config, dtype: np.dtype) -> None:
        self.kind = config.family.norm
        self.epsilon = config.epsilon
        self.scale = nnx.Param(jnp.zeros(features, dtype))
        self.bias = nnx.data(nnx.Param(jnp.zeros(features, dtype)) if self.kind == "layer" else None)

    def __call__(self, x: Array) -> Array:
        vectors = [_as_float32_of_rank(each, x.ndim) for each in (self.scale, self.bias) if each is not None]
        normalise = functools.partial(_normalise, kind=self.kind, epsilon=self.epsilon)
        if x.size == x.shape[-1] and checks.is_traced(x):
            return run_as_two_rows(normalise, add_zero_row, x, *vectors)
        return normalise(x, *vectors)


def _normalise(x: Array, scale: Array, bias: Array | None = None, *, kind: str, epsilon: float) -> Array:
    y = x.astype(jnp.float32)
    if kind == "layer":
        y -= y.mean(axis=-1, keepdims=True)
    y *= jax.lax.rsqrt(jnp.square(y).mean(axis=-1, keepdims=True) + epsilon)
    y *= 1 + scale if kind == "rms_offset" else scale
    if bias is not None:
        y += bias
    return y.astype(x.dtype)


def _as_float32_of_rank(vector: nnx.Param, rank: int) -> Array:
    return lax.broadcast_to_rank(vector[...].astype(jnp.float32), rank)


@functools.lru_cache(maxsize=64)
def blank_modules(config: Config, dtype: np.dtype, fast: bool = False) -> Modules:
    """The modules with a `jax.ShapeDtypeStruct` for each array. They are shared, so copy before changing.

    `fast` chooses the products. The leaves are the same either way.
    """
    products = _FAST if fast else _PLAIN
    width = config.attention.in_features
    vocab = config.vocab_size

    def make_embedding() -> nnx.Embed:
        module = nnx.Embed(vocab, width, param_dtype=dtype, embedding_init=_ZEROS, rngs=nnx.Rngs(0))
        module.dtype = None  # So that it follows its table, if that is cast.
        return module

    @functools.cache
    def make_block(window: int | None, rope: RoPE | None) -> Block:
        return jax.eval_shape(lambda: Block(config, window, rope, dtype, products))

    def make_head() -> Linear | None:
        return None if config.tied_head else Linear(width, vocab, dtype, products, use_bias=False)

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return Modules(
            embedding=jax.eval_shape(make_embedding),
            layers=nnx.List(map(make_block, config.windows, config.ropes)),
            final_norm=jax.eval_shape(lambda: Norm(width, config, dtype)),
            head=jax.eval_shape(make_head),
        )


def paths_of(modules: Modules) -> list[tuple[str, ...]]:
    """The path of each leaf's parameter, such as `("layers", "3", "mlp", "up", "kernel")`."""
    params, _ = jax.tree.flatten_with_path(modules, is_leaf=lambda node: isinstance(node, nnx.Param))
    return [tuple(jax.tree_util.keystr(path, simple=True, separator="/").split("/")) for path, _ in params]


def _make_attention(
    config: Config, window: int | None, rope: RoPE | None, dtype: np.dtype, products: Products
) -> CachedAttention:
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
    for projection in (attention.query, attention.key, attention.value, attention.out):
        projection.dot_general = products.inputs_first
    if config.qkv_bias and not config.out_bias:
        attention.out.use_bias = False
        attention.out.bias = nnx.data(None)
    if config.family.names.query_norm:
        attention.query_norm = Norm(settings.head_dim, config, dtype)
        attention.key_norm = Norm(settings.head_dim, config, dtype)
    return attention


# The plain products, which the modules of a `Decoder` hold. qwix can intercept them.


def _multiply_plainly(
    x: Array, kernel: Array, dimension_numbers: lax.DotDimensionNumbers, **options: Unpack[ProductOptions]
) -> Array:
    """A `dot_general` whose kernel qwix recognises, which it does only as the unmodified right operand.

    On an explicit mesh, qwix's adapters need the summed axes of `x` unsplit.
    """
    (summed, _), _ = dimension_numbers
    sharding = jax.typeof(x).sharding
    if any(sharding.spec[axis] is not None for axis in summed):
        whole = (None if axis in summed else split for axis, split in enumerate(sharding.spec))
        x = jax.reshard(x, sharding.update(spec=jax.P(*whole)))
    return project(x, kernel, dimension_numbers, **options)


def _multiply_plainly_outputs_first(x: Array, kernel: Array) -> Array:
    return _multiply_plainly(x, kernel, (((x.ndim - 1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


# The fast products. A decode step multiplies a few rows by a large matrix. By default XLA on a CPU first
# repacks the matrix, or converts it from bfloat16, and either costs more than the product. These forms avoid
# both. Other devices get a plain product.

_FEW_ROWS = 64  # With more rows, repacking the matrix pays for itself.
_BAND = 32  # The rows of a kernel that a CPU multiplies at a time.


def multiply_outputs_first(x: Array, kernel: Array) -> Array:
    """float32 `[..., outputs]`, from `[..., inputs]` and a kernel `[outputs, inputs]`."""
    rows = x.reshape(-1, x.shape[-1])
    default = _contract
    if len(rows) <= _FEW_ROWS and kernel.dtype == jnp.float32:
        y = lax.platform_dependent(rows, kernel, cpu=_multiply_from_the_left, default=default)
    else:
        y = default(rows, kernel)
    return y.reshape(*x.shape[:-1], -1)


def _multiply_inputs_first(
    x: Array, kernel: Array, dimension_numbers: lax.DotDimensionNumbers, **unused: object
) -> Array:
    """The `dot_general` of an `nnx.LinearGeneral`, whose kernel's leading axes are the last axes of `x`."""
    (_, summed), _ = dimension_numbers
    leading = x.shape[: -len(summed)]
    outputs = kernel.shape[len(summed) :]
    # An explicit mesh can follow a reshape only one group of axes at a time.
    rows = x.reshape(*leading, -1).reshape(math.prod(leading), -1)
    matrix = kernel.reshape(-1, *outputs).reshape(rows.shape[1], -1)
    few = len(rows) <= (_FEW_ROWS if matrix.dtype == jnp.float32 else 1)
    unsplit = all(jax.typeof(each).sharding.mesh.empty for each in (rows, matrix))
    axes = ((1,), (0,)), ((), ())
    default = functools.partial(project, dimension_numbers=axes, preferred_element_type=jnp.float32)
    if few and unsplit and len(matrix) % _BAND == 0:
        y = lax.platform_dependent(rows, matrix, cpu=_multiply_in_bands, default=default)
    else:
        y = default(rows, matrix)
    return y.astype(x.dtype).reshape(*leading, -1).reshape(*leading, *outputs)


def _multiply_from_the_left(rows: Array, kernel: Array) -> Array:
    """A CPU repacks the right operand, but reads the left where it lies."""
    return lax.optimization_barrier(_contract(kernel, rows)).T


def _multiply_in_bands(rows: Array, matrix: Array) -> Array:
    """Split-K: each band of rows is contiguous and fits the CPU's cache, so memory is read in order."""
    row_bands = rows.reshape(len(rows), -1, _BAND).swapaxes(0, 1)
    matrix_bands = matrix.reshape(-1, _BAND, matrix.shape[1])
    partial_sums = jnp.matmul(row_bands, matrix_bands, preferred_element_type=jnp.float32)
    return lax.optimization_barrier(partial_sums).sum(0)


def _contract(left: Array, right: Array) -> Array:
    """`left @ right.T` with a float32 result. In any other form, a CPU converts bfloat16 first."""
    axes = ((1,), (1,)), ((), ())
    return dot_general(left, right, axes, preferred_element_type=jnp.float32)


_PLAIN = Products(_multiply_plainly, _multiply_plainly_outputs_first)
_FAST = Products(_multiply_inputs_first, multiply_outputs_first)
