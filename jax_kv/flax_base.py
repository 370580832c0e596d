"""What the NNX and linen layers have in common: their methods, and the options that they take from Flax."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from jax_kv import checks
from jax_kv.attention.attend import CacheOrNone
from jax_kv.cache import CacheOptions, KVCache
from jax_kv.cache.chunk import Chunk
from jax_kv.layer import Attention, Transform
from jax_kv.one_row import repeat_row, run_as_two_rows
from jax_kv.rope import Positions
from jax_kv.sharding import MeshAxes

Initializer = Callable[..., object]  # From (key, shape, dtype) to an array, which an annotation may box.

_UNPATCHED_PRODUCT = lax.dot_general.__code__  # qwix replaces this while it runs a model.


class LayerBase:
    """The methods of `CachedAttention`. A subclass provides the modules below, and its settings."""

    query: Transform
    key: Transform
    value: Transform
    out: Transform
    query_norm: Transform | None
    key_norm: Transform | None

    def _settings(self) -> Attention:
        raise NotImplementedError

    def _cache_dtype(self) -> DTypeLike:
        raise NotImplementedError

    def _create_all_parameters(self) -> None:
        """Runs before a call that uses only some of the modules, for linen's sake."""

    def init_cache(self, batch_size: int, capacity: int, **create_options: Unpack[CacheOptions]) -> KVCache:
        """An empty cache for this layer, in its dtype by default. The options are `KVCache.create`'s."""
        return self._settings().init_cache(batch_size, capacity, self._cache_dtype(), create_options)

    def __call__(
        self,
        x: Float[ArrayLike, "B T in_features"],
        cache: CacheOrNone,
        *,
        positions: Positions | None = None,
        mask: Shaped[ArrayLike, "B T"] | None = None,
        layer: Int[ArrayLike, ""] | None = None,
        causal: bool = True,
        chunk_mask: Bool[ArrayLike, "B T T"] | None = None,
        segment_ids: Int[ArrayLike, "B T"] | None = None,
        cu_seqlens: Int[ArrayLike, " B+1"] | Sequence[int] | None = None,
        alibi_slopes: Float[ArrayLike, "*B H"] | None = None,
        sinks: Float[ArrayLike, " H"] | None = None,
        batch_invariant: bool = False,
        append: bool = True,
    ) -> tuple[Float[Array, "B T out_features"], CacheOrNone]:
        """Attends from `x`, and returns the output and the cache with `x` added.

        Pass `cache=None` to train. With `append=False` no key or value is computed or stored, and the real
        tokens stand at their row's last positions. `rope` rotates each token to the position that `attend`
        gives it, or to `positions`. The other arguments are `attend`'s. The output at padding is the bias of
        `out`.
        """
        settings = self._settings()
        checks.flags(append=append)
        if not append:
            if cache is None:
                raise ValueError("append=False reads keys and values from a cache, but cache is None")
            if settings.rope is not None and positions is None and causal is False:
                raise ValueError(
                    "with append=False and causal=False the queries need not be the cache's last tokens, so "
                    "RoPE cannot place them: pass positions=, or give a cross-attention layer no rope"
                )
            self._create_all_parameters()
        x = settings.check_inputs(x, cache, append)
        chunk = Chunk.create(
            x.shape,
            None if cache is None else cache.batch_size,
            mask=mask,
            chunk_mask=chunk_mask,
            segment_ids=segment_ids,
            cu_seqlens=cu_seqlens,
        )
        return settings.attend(
            self,
            x,
            cache,
            chunk,
            positions=positions,
            layer=layer,
            causal=causal,
            alibi_slopes=alibi_slopes,
            sinks=sinks,
            batch_invariant=batch_invariant,
            append=append,
        )

    def append(
        self,
        x: Float[ArrayLike, "B T in_features"],
        cache: KVCache,
        *,
        positions: Positions | None = None,
        mask: Shaped[ArrayLike, "B T"] | None = None,
        layer: Int[ArrayLike, ""] | None = None,
    ) -> KVCache:
        """Projects `x` and stores its keys and values as a call would, but attends to nothing."""
        if cache is None:
            raise ValueError("append stores keys and values in a cache, but cache is None: use init_cache")
        settings = self._settings()
        self._create_all_parameters()
        x = settings.check_inputs(x, cache, append=True)
        chunk = Chunk.create(x.shape, cache.batch_size, mask=mask)
        return settings.store(self, x, cache, chunk, positions, layer)


class ProductOptions(TypedDict, total=False):
    """The options of `lax.dot_general`."""

    precision: lax.PrecisionLike
    preferred_element_type: DTypeLike | None
    out_sharding: jax.NamedSharding | None


def dot_general(
    lhs: Array, rhs: Array, dimension_numbers: lax.DotDimensionNumbers, **options: Unpack[ProductOptions]
) -> Array:
    """`lax.dot_general` with no batch axes, whose free axes keep their sharding.

    When a summed axis is split over an explicit mesh axis, as in tensor parallelism, JAX requires the
    result's sharding to be given.
    """
    if not isinstance(rhs, Array):  # A kernel that qwix has quantised. qwix intercepts the call below.
        return lax.dot_general(lhs, rhs, dimension_numbers, **options)
    summed_axes, _ = dimension_numbers
    free: list[MeshAxes] = []
    mesh = None
    for operand, summed in zip((lhs, rhs), summed_axes, strict=True):
        sharding = jax.typeof(operand).sharding
        free += [split for axis, split in enumerate(sharding.spec) if axis not in summed]
        if any(sharding.spec[axis] is not None for axis in summed):
            mesh = sharding.mesh
    if mesh is not None and options.get("out_sharding") is None:
        options["out_sharding"] = jax.NamedSharding(mesh, jax.P(*free))
    return lax.dot_general(lhs, rhs, dimension_numbers, **options)


def project(
    x: Array, kernel: Array, dimension_numbers: lax.DotDimensionNumbers, **options: Unpack[ProductOptions]
) -> Array:
    """The `dot_general` of the four projections, in which a GPU takes one token as two."""
    (summed, _), _ = dimension_numbers
    rows = math.prod(size for axis, size in enumerate(x.shape) if axis not in summed)
    # qwix must meet the product in the caller's own trace, where it may create adapters or draw a dropout.
    intercepted = getattr(lax.dot_general, "__code__", None) is not _UNPATCHED_PRODUCT
    if rows == 1 and not intercepted and checks.is_traced(x, kernel):
        return _project_one_row(x, kernel, dimension_numbers, **options)
    return dot_general(x, kernel, dimension_numbers, **options)


@functools.partial(jax.jit, static_argnums=2, static_argnames=[*ProductOptions.__annotations__], inline=True)
def _project_one_row(
    x: Array, kernel: Array, dimension_numbers: lax.DotDimensionNumbers, **options: Unpack[ProductOptions]
) -> Array:
    product = functools.partial(dot_general, dimension_numbers=dimension_numbers, **options)
    return run_as_two_rows(product, repeat_row, x, kernel)


def lecun_normal(key: Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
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
