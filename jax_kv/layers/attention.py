"""The attention layer, less its parameters: what the NNX and linen modules and the decoder share."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_kv import checks
from jax_kv.attention.api import attend
from jax_kv.attention.rotary import rotate
from jax_kv.backends import dispatch
from jax_kv.backends.protocol import Implementation
from jax_kv.cache import CacheOptions, KVCache
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.stepping import lengths_in_layer, token_mask
from jax_kv.layers.rope import RoPE, Rotation, rotated_pairs, rotation_at

Transform = Callable[[jax.Array], jax.Array]


class Projections(Protocol):
    """The parameters of a layer, as callables. The norms may be None."""

    @property
    def query(self) -> Transform: ...
    @property
    def key(self) -> Transform: ...
    @property
    def value(self) -> Transform: ...
    @property
    def out(self) -> Transform: ...
    @property
    def query_norm(self) -> Transform | None: ...
    @property
    def key_norm(self) -> Transform | None: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention:
    """A layer's settings, and the way from its input to its output."""

    in_features: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RoPE | None
    scale: float | None
    window: int | None
    softcap: float | None
    implementation: Implementation | None

    @classmethod
    def create(
        cls,
        in_features: int,
        num_heads: int,
        *,
        num_kv_heads: int | None,
        head_dim: int | None,
        rope: RoPE | None,
        scale: float | None,
        window: int | None,
        softcap: float | None,
        implementation: str | None,
    ) -> "Attention":
        """Fills in the defaults, and refuses what could never run."""
        checks.size("in_features", in_features)
        checks.size("num_heads", num_heads)
        if head_dim is None:
            head_dim, rest = divmod(in_features, num_heads)
            if rest:
                raise ValueError(
                    f"in_features ({in_features}) is not a multiple of num_heads ({num_heads}): pass head_dim"
                )
        if num_kv_heads is None:
            num_kv_heads = num_heads
        checks.size("num_kv_heads", num_kv_heads)
        checks.size("head_dim", head_dim)
        if num_heads % num_kv_heads:
            raise ValueError(f"num_heads ({num_heads}) must be a multiple of num_kv_heads ({num_kv_heads})")
        if rope is not None:
            if not isinstance(rope, RoPE):
                raise TypeError(f"rope must be a jax_kv.RoPE or None, got {rope!r}")
            rotated_pairs(rope, head_dim)
        if scale is not None:
            checks.number("scale", scale)
        if window is not None:
            checks.size("window", window)
        if softcap is not None:
            checks.number("softcap", softcap, positive=True)
        return cls(
            in_features=in_features,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            rope=rope,
            scale=scale,
            window=window,
            softcap=softcap,
            implementation=dispatch.checked(implementation),
        )

    def init_cache(self, batch_size: int, capacity: int, dtype: DTypeLike, options: CacheOptions) -> KVCache:
        """An empty cache for these heads, in `dtype` unless `options` names another."""
        options = {"dtype": dtype, **options}
        return KVCache.create(
            batch_size=batch_size,
            capacity=capacity,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            **options,
        )

    def rotation(self, mask: jax.Array, lengths: jax.Array | None) -> Rotation | None:
        """The rotation of new tokens that follow `lengths` earlier ones."""
        if self.rope is None:
            return None
        return rotation_at(self.rope, Chunk.padded(mask).positions(lengths), self.head_dim)

    def __call__(
        self,
        projections: Projections,
        x: ArrayLike,
        cache: KVCache | None,
        mask: ArrayLike | None,
        layer: ArrayLike | None,
        rotation: Rotation | None = None,
    ) -> tuple[jax.Array, KVCache | None]:
        """The layer's output and its cache. `rotation` is computed here unless it is passed."""
        x = jnp.asarray(checks.array("x", x, "float", ("B", "T", self.in_features)))
        batch, tokens, _ = x.shape
        check_cache(cache, batch)
        real = token_mask(mask, batch, tokens)
        if mask is not None:  # NaN in the padding would reach the projections' gradients.
            x = jnp.where(real[..., None], x, 0)

        query = projections.query(x).reshape(batch, tokens, self.num_heads, self.head_dim)
        key = projections.key(x).reshape(batch, tokens, self.num_kv_heads, self.head_dim)
        value = projections.value(x).reshape(key.shape)
        if projections.query_norm is not None and projections.key_norm is not None:
            query, key = projections.query_norm(query), projections.key_norm(key)
        rotation = rotation or self.rotation(real, None if cache is None else lengths_in_layer(cache, layer))
        if self.rope is not None and rotation is not None:
            query, key = (rotate(heads, *rotation, self.rope.interleaved) for heads in (query, key))

        dtype = value.dtype if cache is None else cache.dtype
        heads, cache = attend(
            query.astype(dtype),
            key.astype(dtype),
            value.astype(dtype),
            cache,
            mask=mask,
            layer=layer,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            implementation=None if cache is None else self.implementation,
        )
        return projections.out(heads.astype(value.dtype)), cache


def check_cache(cache: object, batch: int) -> None:
    """Raises unless `cache` is None or a cache with a row for each row of the input."""
    if cache is None:
        return
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must come from init_cache, or be None, got {type(cache).__name__}")
    if (rows := cache.batch_size) != batch:
        raise ValueError(f"the input has {batch} rows but the cache has {rows}: make it with that batch_size")


def dot_general(lhs: jax.Array, rhs: jax.Array, dimension_numbers: Any, **options: Any) -> jax.Array:
    """`lax.dot_general` with no batch axes, whose free axes keep their sharding.

    An explicit mesh has to be told so when the summed axis is split, as in tensor parallelism.
    """
    summed_axes, _ = dimension_numbers
    shardings = jax.typeof(lhs).sharding, jax.typeof(rhs).sharding
    for operand, axes in zip(shardings, summed_axes, strict=True):
        if any(operand.spec[axis] is not None for axis in axes):
            free = (
                split
                for sharding, summed in zip(shardings, summed_axes, strict=True)
                for axis, split in enumerate(sharding.spec)
                if axis not in summed
            )
            options["out_sharding"] = NamedSharding(operand.mesh, PartitionSpec(*free))
    return jax.lax.dot_general(lhs, rhs, dimension_numbers, **options)
