"""The static description of a cache, and the options that are refused."""

import dataclasses
import math
from typing import Any

import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jax_kv import checks
from jax_kv.cache.addressing import pages_for
from jax_kv.cache.quantize import Joined, Quantize, storage_dtype
from jax_kv.sharding import AnyMesh, MeshAxes, axis_names

_SLOT_MULTIPLE = 64  # The GPU kernel's tile of keys.
_SMALLEST_PAGE = 16  # The GPU kernel copies this many keys at once, never across a page's or a ring's end.
_SPARE_SLOTS = 16  # Past an unpaged row's capacity: see `Spec.slots`.
LARGEST_SIZE = 2**29  # Sums of positions and windows stay within int32.


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclasses.dataclass(frozen=True)
class Spec:
    """Everything about a cache but its contents and its number of rows."""

    capacity: int
    num_kv_heads: int
    head_dim: int
    dtype: np.dtype
    num_layers: int | None
    ring: bool
    quantize: Quantize | None
    page_size: int | None
    num_pages: int | None
    sharding: NamedSharding | None
    value_dim: int
    values_in_keys: bool

    @property
    def layers(self) -> int:
        return self.num_layers or 1

    @property
    def head_copies(self) -> int:
        """How often storage holds each head. With more devices than heads, each device holds one copy."""
        return max(self.shards(2) // self.num_kv_heads, 1)

    @property
    def stored_heads(self) -> int:
        return self.num_kv_heads * self.head_copies

    @property
    def slots(self) -> int:
        """The slots of a page. An unpaged row has spare slots, so a decode step can always write."""
        if self.page_size or not self.values_in_keys:
            return self.page_size or round_up(self.capacity + _SPARE_SLOTS, _SLOT_MULTIPLE)
        spare = min(max(self.capacity // 32, 1), _SPARE_SLOTS)  # Fewer for MLA, whose purpose is memory.
        return round_up(self.capacity + spare, _SMALLEST_PAGE if self.ring else 1)

    @property
    def pages_a_row(self) -> int:
        return pages_for(self.capacity, self.slots)

    def padded(self, dim: int) -> int:
        """`dim`, rounded up to the GPU kernel's copies: 32 bytes wide, or 64 for the smallest pages."""
        width = 64 if self.page_size == _SMALLEST_PAGE else 32
        return round_up(dim, width if self.quantize else width // 2)

    @property
    def joined(self) -> Joined | None:
        """How a key and its value share one stored vector. None if each has a vector of its own."""
        if not self.values_in_keys and self.value_dim == self.head_dim:
            return None
        widths = self.padded(self.head_dim), self.padded(self.value_dim)
        return Joined(0 if self.values_in_keys else widths[0], self.value_dim, widths)

    @property
    def planes(self) -> int:
        """The `[K, slots, D]` arrays that a layer has in a page: keys and values, or one of both joined."""
        return 1 if self.joined else 2

    @property
    def joined_dims(self) -> tuple[int, ...]:
        """The widths of what one stored vector holds, side by side."""
        return (
            (self.head_dim, self.value_dim) if self.joined and not self.values_in_keys else (self.head_dim,)
        )

    @property
    def stored_dim(self) -> int:
        return sum(map(self.padded, self.joined_dims))

    def storage_shape(self, batch_size: int) -> tuple[int, int, int, int]:
        """`[P, planes * L, K, slots]`: the leading axes of the stored vectors, and of their scales."""
        return self.num_pages or batch_size, self.planes * self.layers, self.stored_heads, self.slots

    def storage_bytes(self, batch_size: int) -> int:
        """The bytes of the stored vectors, their scales and the page table."""
        vector = self.stored_dim * storage_dtype(self.dtype, self.quantize).itemsize
        scales = 4 * len(self.joined_dims) * bool(self.quantize)
        table = 4 * batch_size * self.pages_a_row * bool(self.page_size)
        return math.prod(self.storage_shape(batch_size)) * (vector + scales) + table

    def has_layer(self, layer: Array) -> Array:
        """Whether a traced `layer`, which could not raise, is in range."""
        return (layer >= 0) & (layer < self.layers)

    def layer_index(self, layer: ArrayLike | None) -> Array:
        """A caller's `layer` argument, checked, as an index."""
        if self.num_layers and layer is None:
            raise ValueError(f"This cache stacks {self.num_layers} layers: pass layer= to say which.")
        if not self.num_layers and layer is not None:
            raise ValueError(
                "layer was given, but this cache has no stacked layers: create it with num_layers=."
            )
        return checks.integers("layer", 0 if layer is None else layer, (), least=0, below=self.layers)

    def checked_tokens(
        self, key: ArrayLike, value: ArrayLike | None, shape: checks.Shape
    ) -> tuple[Array, Array | None]:
        """A caller's keys and values, whose first two axes are to be of this `shape`."""
        heads = *shape, self.num_kv_heads
        key = checks.array("key, to match the cache,", key, "float", (*heads, self.head_dim))
        checks.same_dtype(self.dtype, "the cache", key=key)
        if self.values_in_keys:
            if value is not None:
                raise ValueError("This cache has values_in_keys, so it stores keys alone: pass value=None.")
            return key, None
        if value is None:
            raise ValueError("value is None, but this cache was not created with values_in_keys=True.")
        value = checks.array("value", value, "float", (*key.shape[:3], self.value_dim))
        checks.same_dtype(self.dtype, "the cache", value=value)
        return key, value

    @property
    def mesh(self) -> AnyMesh | None:
        return None if self.sharding is None else self.sharding.mesh

    def mesh_axes(self, axis: int) -> MeshAxes:
        """The mesh axes that split this axis of `[B, capacity, K, D]`, if any."""
        return None if self.sharding is None else (*self.sharding.spec, None, None, None, None)[axis]

    def shards(self, axis: int) -> int:
        """The number of parts into which this axis of `[B, capacity, K, D]` is split."""
        sizes = {} if self.sharding is None else self.sharding.mesh.shape
        return math.prod(sizes[name] for name in axis_names(self.mesh_axes(axis)))

    def check_rows(self, batch_size: int) -> None:
        if batch_size % self.shards(0):
            raise ValueError(
                f"{batch_size} rows cannot be split over the {self.shards(0)} devices of mesh axis "
                f"{self.mesh_axes(0)!r}. Use a multiple of {self.shards(0)} rows."
            )


def checked(given: Spec, batch_size: int) -> Spec:
    """The options in canonical form. Raises if they make no cache."""
    optional = {name: getattr(given, name) for name in ("num_layers", "page_size", "num_pages")}
    required = "capacity", "num_kv_heads", "head_dim", "value_dim"
    sizes: dict[str, Any] = {name: getattr(given, name) for name in required}
    sizes |= {name: value for name, value in optional.items() if value is not None}
    sizes = {name: checks.size(name, value, most=LARGEST_SIZE) for name, value in sizes.items()}
    checks.size("batch_size", batch_size, most=LARGEST_SIZE)
    spec = dataclasses.replace(given, dtype=checks.float_dtype("dtype", given.dtype), **sizes)
    checks.flags(ring=spec.ring, values_in_keys=spec.values_in_keys)
    if spec.values_in_keys and spec.value_dim > spec.head_dim:
        raise ValueError(
            f"With values_in_keys the values are a part of the keys, so value_dim ({spec.value_dim}) must be "
            f"at most head_dim ({spec.head_dim})."
        )
    if spec.quantize not in (None, "int8", "fp8"):
        raise ValueError(f"quantize must be 'int8', 'fp8' or None, got {spec.quantize!r}.")
    if spec.sharding is not None:
        _check_sharding(spec, batch_size)
    if spec.page_size is None:
        if spec.num_pages is not None:
            raise ValueError("num_pages sizes the pool of a paged cache: pass page_size too.")
        return spec
    if spec.ring:
        raise ValueError(
            "ring and page_size do not combine: a ring reuses its own slots, so it has nothing to take from "
            "a pool or give back. Drop one of them."
        )
    if spec.page_size < _SMALLEST_PAGE or spec.page_size & (spec.page_size - 1):
        raise ValueError(f"page_size must be a power of two from 16, got {spec.page_size}.")
    return dataclasses.replace(spec, num_pages=spec.num_pages or batch_size * spec.pages_a_row)


def _check_sharding(spec: Spec, batch_size: int) -> None:
    if not isinstance(spec.sharding, NamedSharding):
        raise TypeError(f"sharding must be a NamedSharding over [B, capacity, K, D], got {spec.sharding!r}.")
    if len(spec.sharding.spec) > 4 or spec.shards(1) > 1 or spec.shards(3) > 1:
        raise ValueError(
            f"sharding may split the rows and heads of [B, capacity, K, D], got {spec.sharding.spec}. Each "
            "softmax needs all of a head's tokens and features on one device."
        )
    spec.check_rows(batch_size)
    if spec.num_kv_heads % spec.shards(2) and spec.shards(2) % spec.num_kv_heads:
        raise ValueError(
            f"{spec.num_kv_heads} key/value heads cannot be split over the {spec.shards(2)} devices of mesh "
            f"axis {spec.mesh_axes(2)!r}. Give that axis a divisor or a multiple of the heads, or split "
            "the rows instead."
        )
