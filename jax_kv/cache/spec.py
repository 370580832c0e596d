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
from jax_kv.cache.formats import Quantize

_SLOT_MULTIPLE = 64  # The kernel's tile of keys.
_SPARE_SLOTS = 16
_LARGEST_CAPACITY = 2**29  # Sums of positions and windows stay within int32.


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def axis_names(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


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

    @property
    def layers(self) -> int:
        return self.num_layers or 1

    @property
    def slots(self) -> int:
        """The slots of a page. An unpaged row has spare ones, so a decode step can always write."""
        return self.page_size or round_up(self.capacity + _SPARE_SLOTS, _SLOT_MULTIPLE)

    @property
    def pages_a_row(self) -> int:
        return pages_for(self.capacity, self.slots)

    @property
    def stored_dim(self) -> int:
        """`head_dim`, padded to the width of the kernel's copies: 32 bytes, or 64 for the smallest pages."""
        width = 64 if self.page_size == 16 else 32
        return round_up(self.head_dim, width if self.quantize else width // 2)

    def layer_index(self, layer: ArrayLike | None) -> Array:
        """A caller's `layer` argument, checked, as an index."""
        if self.num_layers and layer is None:
            raise ValueError(f"This cache stacks {self.num_layers} layers: pass layer= to say which.")
        if not self.num_layers and layer is not None:
            raise ValueError(
                "layer was given, but this cache has no stacked layers: create it with num_layers=."
            )
        return checks.integers("layer", 0 if layer is None else layer, (), least=0, below=self.layers)

    def mesh_axes(self, axis: int) -> Any:
        """The mesh axes that split this axis of `[B, capacity, K, D]`, if any."""
        return None if self.sharding is None else (*self.sharding.spec, None, None, None, None)[axis]

    def shards(self, axis: int) -> int:
        sizes = {} if self.sharding is None else self.sharding.mesh.shape
        return math.prod(sizes[name] for name in axis_names(self.mesh_axes(axis)))

    def check_rows(self, batch_size: int) -> None:
        if batch_size % self.shards(0):
            raise ValueError(
                f"{batch_size} rows cannot be split over the {self.shards(0)} devices of mesh axis "
                f"{self.mesh_axes(0)!r}. Use a multiple of {self.shards(0)} rows."
            )


def checked(given: Spec, batch_size: int) -> Spec:
    """The options in canonical form, or the reason that they make no cache."""
    optional = {name: getattr(given, name) for name in ("num_layers", "page_size", "num_pages")}
    sizes: dict[str, Any] = {name: getattr(given, name) for name in ("capacity", "num_kv_heads", "head_dim")}
    sizes |= {name: value for name, value in optional.items() if value is not None}
    sizes = {name: checks.size(name, value) for name, value in sizes.items()}
    spec = dataclasses.replace(given, dtype=checks.float_dtype("dtype", given.dtype), **sizes)
    if spec.capacity > _LARGEST_CAPACITY:
        raise ValueError(f"capacity must be at most {_LARGEST_CAPACITY:,}, got {spec.capacity:,}.")
    if not isinstance(spec.ring, bool):
        raise TypeError(f"ring must be True or False, got {spec.ring!r}.")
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
    if spec.page_size < 16 or spec.page_size & (spec.page_size - 1):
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
    if spec.num_kv_heads % spec.shards(2):
        raise ValueError(
            f"{spec.num_kv_heads} key/value heads cannot be split over the {spec.shards(2)} devices of mesh "
            f"axis {spec.mesh_axes(2)!r}. Use fewer devices on that axis, or split the rows instead."
        )
