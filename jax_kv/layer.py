"""The attention layer without its parameters: what the NNX and linen modules and the decoder share."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_kv import checks
from jax_kv.attention.attend import CacheOrNone, attend
from jax_kv.backends import dispatch
from jax_kv.backends.base import Implementation
from jax_kv.cache import CacheOptions, KVCache, spec_of
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.stepping import note_rotation, positions_in_layer
from jax_kv.flax_options import Precision, precision_name
from jax_kv.rope import RoPE, Rotation, rotate, rotated_pairs, rotation_at
from jax_kv.sharding import auto_partition, split_of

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
    """A layer's settings and its forward pass. The parameters are passed to each call as `Projections`."""

    in_features: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    value_dim: int
    out_features: int
    rope: RoPE | None
    scale: float | None
    window: int | None
    softcap: float | None
    implementation: Implementation | None
    precision: str | None
    # RoPE's cosines and sines for the current call, where a decoder has computed them for all its layers.
    rotation_ahead: Rotation | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        """Checks the settings that may be replaced after `create`."""
        if self.rope is not None:
            if not isinstance(self.rope, RoPE):
                raise TypeError(f"rope must be a jax_kv.RoPE or None, got {self.rope!r}")
            rotated_pairs(self.rope, self.head_dim)
        if self.scale is not None:
            checks.number("scale", self.scale)
        if self.window is not None:
            checks.size("window", self.window)
        if self.softcap is not None:
            checks.number("softcap", self.softcap, positive=True)
        dispatch.check_implementation(self.implementation)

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
        value_dim: int | None = None,
        out_features: int | None = None,
        precision: Precision | None = None,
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
        return cls(
            in_features=in_features,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            value_dim=head_dim if value_dim is None else checks.size("value_dim", value_dim),
            out_features=in_features if out_features is None else checks.size("out_features", out_features),
            rope=rope,
            scale=scale,
            window=window,
            softcap=softcap,
            implementation=cast(Implementation | None, implementation),
            precision=precision_name(precision),
        )

    def init_cache(self, batch_size: int, capacity: int, dtype: DTypeLike, options: CacheOptions) -> KVCache:
        """An empty cache for these heads, in `dtype` unless `options` names another."""
        self._check_values(options.get("value_dim"), options.get("values_in_keys", False))
        options = {"dtype": dtype, **options, "value_dim": self.value_dim}
        return KVCache.create(
            batch_size=batch_size,
            capacity=capacity,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            **options,
        )

    def rotation(self, positions: jax.Array) -> Rotation | None:
        return None if self.rope is None else rotation_at(self.rope, positions, self.head_dim)

    def __call__(
        self,
        projections: Projections,
        x: ArrayLike,
        cache: CacheOrNone,
        *,
        positions: checks.Values | None = None,
        mask: ArrayLike | None = None,
        layer: ArrayLike | None = None,
        causal: bool = True,
        chunk_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        cu_seqlens: checks.Values | None = None,
        alibi_slopes: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        batch_invariant: bool = False,
        append: bool = True,
    ) -> tuple[jax.Array, CacheOrNone]:
        """The layer's output and its cache."""
        checks.flags(append=append)
        if cache is None and not append:
            raise ValueError("append=False reads keys and values from a cache, but cache is None")
        if self.rope is not None and positions is None and not append and causal is False:
            raise ValueError(
                "with append=False and causal=False the queries need not be the cache's last tokens, so RoPE "
                "cannot place them: pass positions=, or give a cross-attention layer no rope"
            )
        form: dict[str, Any] = {
            "mask": mask,
            "chunk_mask": chunk_mask,
            "segment_ids": segment_ids,
            "cu_seqlens": cu_seqlens,
        }
        x, chunk = self._checked_input(x, cache, append, **form)
        rotation = self.rotation_ahead or self._rotation_of(positions, chunk, cache, layer, append)

        query = _as_heads(projections.query(x), self.num_heads, self.head_dim)
        query_dtype = query.dtype
        dtype = query_dtype if cache is None else cache.dtype
        query = self._norm_and_rotate(query, projections.query_norm, rotation).astype(dtype)
        key, value = self._key_and_value(projections, x, rotation, dtype) if append else (None, None)
        with jax.default_matmul_precision(self.precision) if self.precision else contextlib.nullcontext():
            heads, cache = attend(
                query,
                key,
                value,
                cache,
                layer=layer,
                scale=self.scale,
                window=self.window,
                softcap=self.softcap,
                alibi_slopes=alibi_slopes,
                sinks=sinks,
                implementation=None if cache is None else self.implementation,
                causal=causal,
                return_lse=False,
                batch_invariant=batch_invariant,
                **form,
            )
        if cache is not None and append:
            cache = cast(CacheOrNone, self._note_rotation(cache, chunk, positions))
        return projections.out(heads.astype(query_dtype)), cache

    def append(
        self,
        projections: Projections,
        x: ArrayLike,
        cache: KVCache,
        positions: checks.Values | None,
        mask: ArrayLike | None,
        layer: ArrayLike | None,
    ) -> KVCache:
        """Stores the keys and values of `x` as a call would, and attends to nothing."""
        if cache is None:
            raise ValueError("append stores keys and values in a cache, but cache is None: use init_cache")
        x, chunk = self._checked_input(x, cache, stores=True, mask=mask)
        rotation = self._rotation_of(positions, chunk, cache, layer, stores=True)
        key, value = self._key_and_value(projections, x, rotation, cache.dtype)
        return self._note_rotation(cache.append(key, value, mask=mask, layer=layer), chunk, positions)

    def _note_rotation(self, cache: KVCache, chunk: Chunk, positions: checks.Values | None) -> KVCache:
        """Tells the cache whether its lengths place the tokens. Decode does not, and so pays nothing."""
        if self.rope is None or chunk.tokens == 1:
            return cache
        return note_rotation(cache, by_length=positions is None)

    def _checked_input(
        self, x: ArrayLike, cache: KVCache | None, stores: bool, **form: Any
    ) -> tuple[jax.Array, Chunk]:
        """`x` and its chunk. `form` holds the masks and offsets, and `stores` says whether keys are appended.

        Padding is zeroed, since a NaN there would reach the projections' gradients.
        """
        x = jnp.asarray(checks.array("x", x, "float", ("B", "T", self.in_features)))
        check_cache(cache, len(x) if form.get("cu_seqlens") is None else None)
        if cache is not None:
            self._check_values(spec_of(cache).value_dim, stores and spec_of(cache).values_in_keys)
        chunk = Chunk.create(x.shape, None if cache is None else cache.batch_size, **form)
        if chunk.mask is not None or chunk.packing is not None:
            x = jnp.where(chunk.real[..., None], x, 0)
        return x, chunk

    def _check_values(self, value_dim: int | None, values_in_keys: bool) -> None:
        """Refuses the options of a cache that cannot hold this layer's values."""
        if values_in_keys:
            raise ValueError(
                "a cache with values_in_keys stores keys alone, but this layer projects its own values: "
                "leave that option out, or call jax_kv.attend with value=None"
            )
        if value_dim not in (None, self.value_dim):
            raise ValueError(
                f"the cache's value_dim ({value_dim}) must be the layer's ({self.value_dim}), which "
                "init_cache gives it by default"
            )

    def _rotation_of(
        self,
        positions: checks.Values | None,
        chunk: Chunk,
        cache: KVCache | None,
        layer: ArrayLike | None,
        stores: bool,
    ) -> Rotation | None:
        """The rotation to the caller's `positions`, or else to those that `attend` gives the tokens."""
        if self.rope is None:
            if positions is not None:
                raise ValueError(
                    "positions says where RoPE puts the tokens, but this layer has rope=None: leave it out"
                )
            return None
        if positions is not None:
            rows = chunk.batch if chunk.packing is None else 1
            shapes = dict.fromkeys([(rows, chunk.tokens), (1, chunk.tokens), (chunk.tokens,)])
            return self.rotation(jnp.atleast_2d(checks.integers("positions", positions, *shapes)))
        if cache is None:
            return self.rotation(_positions_without_cache(chunk))
        return self.rotation(positions_in_layer(cache, layer, chunk, stores))

    def _key_and_value(
        self, projections: Projections, x: jax.Array, rotation: Rotation | None, dtype: DTypeLike
    ) -> tuple[jax.Array, jax.Array]:
        key = _as_heads(projections.key(x), self.num_kv_heads, self.head_dim)
        value = _as_heads(projections.value(x), self.num_kv_heads, self.value_dim)
        return self._norm_and_rotate(key, projections.key_norm, rotation).astype(dtype), value.astype(dtype)

    def _norm_and_rotate(
        self, heads: jax.Array, norm: Transform | None, rotation: Rotation | None
    ) -> jax.Array:
        if norm is not None:
            heads = norm(heads)
        if self.rope is not None and rotation is not None:
            heads = rotate(heads, *rotation, self.rope.interleaved)
        return heads


@functools.partial(jax.jit, inline=True)
def _positions_without_cache(chunk: Chunk) -> jax.Array:
    """The tokens' positions, split by row as the chunk's masks are."""
    rows = next((split_of(array)[0] for array in jax.tree.leaves(chunk)), None)
    return auto_partition(lambda chunk: chunk.positions(None), PartitionSpec(rows))(chunk)


def _as_heads(projected: jax.Array, heads: int, dim: int) -> jax.Array:
    return projected.reshape(*projected.shape[:2], heads, dim)


def check_cache(cache: object, batch: int | None) -> None:
    """Raises unless `cache` is None or a cache with `batch` rows. Packed inputs have no `batch`."""
    if cache is None:
        return
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must come from init_cache, or be None, got {type(cache).__name__}")
    if batch not in (None, rows := cache.batch_size):
        raise ValueError(f"the input has {batch} rows but the cache has {rows}: make it with that batch_size")


def dot_general(lhs: jax.Array, rhs: jax.Array, dimension_numbers: Any, **options: Any) -> jax.Array:
    """`lax.dot_general` with no batch axes, whose free axes keep their sharding.

    When a summed axis is split over an explicit mesh axis, as in tensor parallelism, JAX requires the
    result's sharding to be given.
    """
    if not isinstance(rhs, jax.Array):  # A kernel that qwix quantised. qwix intercepts the call below.
        return jax.lax.dot_general(lhs, rhs, dimension_numbers, **options)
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
