"""An attention layer's settings and computation, without its parameters and without Flax.

The Flax layers check a call and then run it here. A decoder checks a call once, and runs all its layers here.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Protocol, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from jax_kv import checks
from jax_kv.attention.attend import CacheOrNone, attend_chunk, check_tokens
from jax_kv.attention.step import Projected
from jax_kv.backends import Implementation, dispatch
from jax_kv.cache import CacheOptions, KVCache, spec_of
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.stepping import note_rotation, positions_in_layer
from jax_kv.rope import Positions, RoPE, Rotation, count_pairs, rotation_at
from jax_kv.sharding import auto_partition, split_of

Transform = Callable[[Array], Array]
Precision = (
    str | lax.Precision | tuple[str, str] | tuple[lax.Precision, lax.Precision] | lax.DotAlgorithmPreset
)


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
    """A layer's settings, and what it computes with the `Projections` that it is given."""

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

    def __post_init__(self) -> None:
        """Checks the settings that may be replaced after `create`."""
        if self.rope is not None:
            if not isinstance(self.rope, RoPE):
                raise TypeError(f"rope must be a jax_kv.RoPE or None, got {self.rope!r}")
            count_pairs(self.rope, self.head_dim)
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
            precision=_name_of_precision(precision),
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

    def check_inputs(self, x: ArrayLike, cache: KVCache | None, append: bool) -> Array:
        """`x` as an array. Raises if it or the cache is not for this layer."""
        x = jnp.asarray(checks.array("x", x, "float", ("B", "T", self.in_features)))
        check_cache_type(cache)
        if cache is not None:
            self._check_values(cache.value_dim, append and spec_of(cache).values_in_keys)
        return x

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

    def attend(
        self,
        projections: Projections,
        x: Array,
        cache: CacheOrNone,
        chunk: Chunk,
        *,
        layer: ArrayLike | None,
        causal: bool,
        batch_invariant: bool,
        rotation: Rotation | None = None,
        positions: Positions | None = None,
        alibi_slopes: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        append: bool = True,
    ) -> tuple[Array, CacheOrNone]:
        """The layer's output and its cache. `rotation` is RoPE's, if the caller has computed it already."""
        x = _zero_padding(x, chunk)
        # A GPU kernel needs the angles from a launch before it. If no other layer shares them, XLA had better
        # rotate as it ends the projections, which it can unless a norm comes between.
        rotates_here = rotation is None and projections.query_norm is None
        if rotation is None:
            rotation = self._find_rotation(cache, chunk, positions, layer, append)
        projected = _project(x, projections.query, self.num_heads, self.head_dim)
        query = _normalise(projected, projections.query_norm)  # A norm may widen the dtype.
        dtype = projected.dtype if cache is None else cache.dtype
        key, value = self._project_key_and_value(projections, x) if append else (None, None)
        rotates_here |= any(heads.dtype != dtype for heads in jax.tree.leaves((query, key)))  # To round once.
        if rotation is not None and rotates_here:
            query, key = jax.tree.map(rotation.apply, (query, key))
            rotation = None
        query, key, value = jax.tree.map(lambda heads: heads.astype(dtype), (query, key, value))
        with jax.default_matmul_precision(self.precision) if self.precision else contextlib.nullcontext():
            heads, cache, _ = attend_chunk(
                *check_tokens(query, key, value, cache),
                cache,
                chunk,
                layer=layer,
                scale=self.scale,
                window=self.window,
                softcap=self.softcap,
                alibi_slopes=alibi_slopes,
                sinks=sinks,
                implementation=None if cache is None else self.implementation,
                causal=causal,
                batch_invariant=batch_invariant,
                rotation=rotation,
                projected=Projected(),
            )
        if cache is not None and append:
            cache = cast(CacheOrNone, self._note_rotation(cache, chunk, positions))
        return projections.out(heads.astype(projected.dtype)), cache

    def store(
        self,
        projections: Projections,
        x: Array,
        cache: KVCache,
        chunk: Chunk,
        positions: Positions | None,
        layer: ArrayLike | None,
    ) -> KVCache:
        """Stores the keys and values that `attend` would."""
        x = _zero_padding(x, chunk)
        rotation = self._find_rotation(cache, chunk, positions, layer, append=True)
        key, value = self._project_key_and_value(projections, x)
        if rotation is not None:
            key = rotation.apply(key)
        cache = cache.append(key.astype(cache.dtype), value.astype(cache.dtype), mask=chunk.mask, layer=layer)
        return self._note_rotation(cache, chunk, positions)

    def _project_key_and_value(self, projections: Projections, x: Array) -> tuple[Array, Array]:
        key = _project(x, projections.key, self.num_kv_heads, self.head_dim)
        key = _normalise(key, projections.key_norm)
        value = _project(x, projections.value, self.num_kv_heads, self.value_dim)
        return key, value

    def _find_rotation(
        self,
        cache: KVCache | None,
        chunk: Chunk,
        positions: Positions | None,
        layer: ArrayLike | None,
        append: bool,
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
            places = jnp.atleast_2d(checks.integers("positions", positions, *shapes))
        elif cache is None:
            places = _positions_of(chunk)
        else:
            places = positions_in_layer(cache, layer, chunk, append)
        return rotation_at(self.rope, places, self.head_dim)

    def _note_rotation(self, cache: KVCache, chunk: Chunk, positions: Positions | None) -> KVCache:
        """Tells the cache whether its lengths place the tokens. Decode does not, and so pays nothing."""
        if self.rope is None or chunk.tokens == 1:
            return cache
        return note_rotation(cache, by_length=positions is None)


def _zero_padding(x: Array, chunk: Chunk) -> Array:
    """A NaN in the padding would reach the projections' gradients."""
    if chunk.mask is None and chunk.packing is None:
        return x
    return jnp.where(chunk.real[..., None], x, 0)


def _project(x: Array, projection: Transform, heads: int, dim: int) -> Array:
    """Queries, keys or values. A user's projection may return the heads side by side on one axis."""
    return projection(x).reshape(*x.shape[:2], heads, dim)


def _normalise(heads: Array, norm: Transform | None) -> Array:
    return heads if norm is None else norm(heads)


@functools.partial(jax.jit, inline=True)
def _positions_of(chunk: Chunk) -> Array:
    """The tokens' positions with no cache, split by row as the chunk's masks are."""
    rows = next((split_of(array)[0] for array in jax.tree.leaves(chunk)), None)
    return auto_partition(lambda chunk: chunk.positions(None), jax.P(rows))(chunk)


def check_cache_type(cache: object) -> None:
    if not isinstance(cache, KVCache | None):
        raise TypeError(f"cache must come from init_cache, or be None, got {type(cache).__name__}")


def _name_of_precision(precision: Precision | None) -> str | None:
    """The name that `jax.default_matmul_precision` takes. A pair of precisions gives the higher."""
    if precision is None:
        return None
    if isinstance(precision, lax.DotAlgorithmPreset):
        precision = precision.name
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        return "default" if precision == "DEFAULT" else precision
    pair = precision if isinstance(precision, tuple) and len(precision) == 2 else (precision,)
    try:
        return max(map(lax.Precision, pair), key=lambda level: level.value).name.lower()
    except (TypeError, ValueError):
        raise ValueError(
            "precision must be None, a jax.lax.Precision or its name, a pair of those, or a "
            f"DotAlgorithmPreset, got {precision!r}"
        ) from None
