"""The static description of a cache: its options, the layout that follows from them, and both as JSON."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jax_kv import checks, compat
from jax_kv.cache.pages import pages_for
from jax_kv.sharding import AnyMesh, MeshAxes, axis_names

Quantize = Literal["int8", "fp8"]

_SLOT_MULTIPLE = 64  # The GPU kernel's tile of keys.
_SMALLEST_PAGE = 16  # The GPU kernel copies this many keys at once, never across a page's or a ring's end.
_SPARE_SLOTS = 16  # Past an unpaged row's capacity: see `Spec.slots`.
LARGEST_SIZE = 2**29  # Sums of positions and windows stay within int32.
_SIZES_AND_DTYPE = {"capacity", "num_kv_heads", "head_dim", "value_dim", "dtype", "num_pages"}


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class CacheOptions(TypedDict, total=False):
    """The optional arguments of `KVCache.create`, for the methods that pass them on."""

    dtype: DTypeLike
    num_layers: int | None
    ring: bool
    quantize: Quantize | None
    page_size: int | None
    num_pages: int | None
    sharding: NamedSharding | None
    value_dim: int | None
    values_in_keys: bool


class NumberFormat(NamedTuple):
    """What a cache's numbers are to its callers, and how they are stored."""

    dtype: np.dtype
    quantize: Quantize | None

    @property
    def storage_dtype(self) -> np.dtype:
        """The dtype of the stored array.

        XLA's CPU compiler converts a whole array in order to update a part of it when the array is fp8 or,
        in older versions, bf16. Those are kept as unsigned integers with the same bits.
        """
        if self.quantize:
            return np.dtype(np.int8 if self.quantize == "int8" else np.uint8)
        as_bits = self.dtype == jnp.bfloat16 and compat.WIDENS_BF16_TO_UPDATE
        return np.dtype(np.uint16) if as_bits else self.dtype


class Joined(NamedTuple):
    """A layout in which one stored vector holds a key, from feature 0, and its value too.

    A narrower or wider value follows the padded key, and has a second scale. MLA's value is the key's start.
    """

    value_start: int
    value_dim: int
    widths: tuple[int, int]  # Of the key and the value, with their padding.


@jax.tree_util.register_static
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

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> "Spec":
        """The reverse of `to_options`. Nothing is checked until `normalise`."""
        value_dim = options["head_dim"] if options["value_dim"] is None else options["value_dim"]
        return cls(**{**options, "value_dim": value_dim})  # type: ignore[arg-type]

    def to_options(self) -> dict[str, object]:
        """The arguments of `KVCache.create` that give this spec, all but `batch_size`."""
        options = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        options["dtype"] = self.dtype.name
        options["value_dim"] = None if self.value_dim == self.head_dim else self.value_dim
        return options

    @classmethod
    def from_json(cls, text: str | bytes) -> "Spec":
        """The reverse of `to_json`, unchecked. With too few devices, the sharding's mesh is abstract."""
        options = json.loads(text)
        sharding = options["sharding"] and _rebuild_sharding(**options["sharding"])
        return cls.from_options(options | {"dtype": np.dtype(options["dtype"]), "sharding": sharding})

    def to_json(self) -> str:
        """Saved files hold this text, so the names and the order of the fields are part of their format."""
        sharding = self.sharding and _describe_sharding(self.sharding)
        return json.dumps(self.to_options() | {"sharding": sharding})

    @property
    def features(self) -> frozenset[str]:
        """The options that are in use, by name. One that is a choice, such as "int8", goes by its value."""
        options = {name: value for name, value in vars(self).items() if name not in _SIZES_AND_DTYPE}
        return frozenset(
            value if isinstance(value, str) else name for name, value in options.items() if value
        )

    @property
    def number_format(self) -> NumberFormat:
        return NumberFormat(self.dtype, self.quantize)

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

    def pad_dim(self, dim: int) -> int:
        """`dim`, rounded up to the GPU kernel's copies: 32 bytes wide, or 64 for the smallest pages."""
        width = 64 if self.page_size == _SMALLEST_PAGE else 32
        return round_up(dim, width if self.quantize else width // 2)

    @property
    def joined(self) -> Joined | None:
        """How a key and its value share one stored vector. None if each has a vector of its own."""
        if not self.values_in_keys and self.value_dim == self.head_dim:
            return None
        widths = self.pad_dim(self.head_dim), self.pad_dim(self.value_dim)
        return Joined(0 if self.values_in_keys else widths[0], self.value_dim, widths)

    @property
    def planes(self) -> int:
        """The `[K, slots, D]` arrays that a layer has in a page: keys and values, or one of both joined."""
        return 1 if self.joined else 2

    @property
    def joined_dims(self) -> tuple[int, ...]:
        """The widths of what one stored vector holds, side by side."""
        return self.part_dims if self.joined else (self.head_dim,)

    @property
    def part_dims(self) -> tuple[int, ...]:
        """The widths of what a token stores: its key and its value, or MLA's key alone."""
        return (self.head_dim,) if self.values_in_keys else (self.head_dim, self.value_dim)

    @property
    def stored_dim(self) -> int:
        return sum(map(self.pad_dim, self.joined_dims))

    def storage_shape(self, batch_size: int) -> tuple[int, int, int, int]:
        """`[P, planes * L, K, slots]`: the leading axes of the stored vectors, and of their scales."""
        return self.num_pages or batch_size, self.planes * self.layers, self.stored_heads, self.slots

    def storage_bytes(self, batch_size: int) -> int:
        """The bytes of the stored vectors, their scales and the page table."""
        vector = self.stored_dim * self.number_format.storage_dtype.itemsize
        scales = 4 * len(self.joined_dims) * bool(self.quantize)
        table = 4 * batch_size * self.pages_a_row * bool(self.page_size)
        return math.prod(self.storage_shape(batch_size)) * (vector + scales) + table

    def has_layer(self, layer: Array) -> Array:
        """Whether `layer` is in range. Under `jit` a bad one raises no error, so the rows are refused."""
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

    def check_tokens(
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

    @property
    def stored_row_axes(self) -> MeshAxes:
        """The mesh axes that split stored rows. A pool serves every row, so a pool is replicated instead."""
        return None if self.page_size else self.mesh_axes(0)

    @property
    def kv_head_axes(self) -> MeshAxes:
        """The mesh axes that split the heads of keys outside storage: none, if heads are copied."""
        return self.mesh_axes(2) if self.head_copies == 1 else None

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


def normalise(given: Spec, batch_size: int) -> Spec:
    """The options in canonical form. Raises if they make no cache."""

    def check_size(name: str) -> int:
        return checks.size(name, getattr(given, name), most=LARGEST_SIZE)

    spec = dataclasses.replace(
        given,
        capacity=check_size("capacity"),
        num_kv_heads=check_size("num_kv_heads"),
        head_dim=check_size("head_dim"),
        value_dim=check_size("value_dim"),
        num_layers=None if given.num_layers is None else check_size("num_layers"),
        page_size=None if given.page_size is None else check_size("page_size"),
        num_pages=None if given.num_pages is None else check_size("num_pages"),
        dtype=checks.float_dtype("dtype", given.dtype),
    )
    checks.size("batch_size", batch_size, most=LARGEST_SIZE)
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


def _describe_sharding(sharding: NamedSharding) -> dict[str, object]:
    mesh = sharding.mesh
    return {
        "axis_names": mesh.axis_names,
        "axis_sizes": mesh.axis_sizes,
        "axis_types": [kind.name for kind in mesh.axis_types],
        "device_ids": [device.id for device in mesh.devices.flat] if isinstance(mesh, Mesh) else None,
        "spec": list(sharding.spec),
    }


def _rebuild_sharding(
    axis_names: list[str],
    axis_sizes: list[int],
    axis_types: list[str],
    device_ids: list[int] | None,
    spec: list[str | list[str] | None],
) -> NamedSharding:
    sizes = tuple(axis_sizes)
    names = tuple(axis_names)
    types = tuple(AxisType[kind] for kind in axis_types)
    devices = {device.id: device for device in jax.devices()}
    mesh: Mesh | AbstractMesh
    if device_ids is None or math.prod(sizes) > len(devices):
        mesh = AbstractMesh(sizes, names, types)
    elif devices.keys() >= set(device_ids):
        mesh = Mesh(np.array([devices[each] for each in device_ids]).reshape(sizes), names, types)
    else:
        mesh = jax.make_mesh(sizes, names, types)
    return NamedSharding(mesh, P(*(tuple(axes) if isinstance(axes, list) else axes for axes in spec)))
