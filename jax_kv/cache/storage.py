"""Where tokens lie in storage, and moving them in and out in place. No write ever starts out of range."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache.addressing import Places, page_in_range
from jax_kv.cache.pages import PageCopies
from jax_kv.cache.quantize import Encoded, Joined
from jax_kv.cache.spec import Spec


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Store:
    """Keys and values where they lie, in `P` pages of `S` slots.

    There are two layouts. A `KVCache` has one array `[P, 2 * layers, K, S, D]`, given as both `keys` and
    `values`, in which planes `2 * layer` and `2 * layer + 1` hold a layer's keys and values; if they are
    `joined`, plane `layer` holds both. flash-attn has two arrays `[P, S, K, D]`, with no `layer`.

    Position `p` lies in slot `p % S`. Without a `table`, row `b` has page `b` alone, which may be a ring.
    """

    keys: Array
    values: Array
    scales: Array | None = None  # when quantised: `Encoded.scales`, with the leading axes of `keys`
    layer: Array | None = None  # int32 []
    table: Array | None = None  # int32 [B, pages a row]; entries past a row's end may hold anything
    joined: Joined | None = dataclasses.field(default=None, metadata={"static": True})
    key_offsets: Array | None = None  # float32 [B, K, D], padded: added to each key whose scale is negative

    @classmethod
    def of(
        cls,
        spec: Spec,
        encoded: Encoded,
        layer: Array,
        table: Array | None = None,
        key_offsets: Array | None = None,
    ) -> "Store":
        """One layer of a `KVCache`'s storage."""
        return cls(encoded.data, encoded.data, encoded.scales, layer, table, spec.joined, key_offsets)

    @property
    def values_have_offsets(self) -> bool:
        """MLA's values are the start of its keys, so they share the keys' scales and offsets."""
        return self.key_offsets is not None and self.joined is not None and self.joined.value_start == 0

    def value_dim(self, head_dim: int) -> int:
        return head_dim if self.joined is None else self.joined.value_dim

    @property
    def planes(self) -> int:
        """As `Spec.planes`."""
        return 1 if self.joined else 2

    @property
    def slot_major(self) -> bool:
        """Whether the layout is flash-attn's."""
        return self.layer is None

    @property
    def num_kv_heads(self) -> int:
        return self.keys.shape[2]

    @property
    def slots(self) -> int:
        return self.keys.shape[1 if self.slot_major else 3]

    @property
    def pages_a_row(self) -> int:
        return 1 if self.table is None else self.table.shape[-1]

    @property
    def slots_a_row(self) -> int:
        return self.slots * self.pages_a_row

    def page(self, row: Array, index: Array) -> Array:
        """The row's `index`-th page, always in range."""
        if self.table is None:
            return row
        return page_in_range(self.table, row, index, len(self.keys))


def write_unused(storage: Encoded, layer: Array, new: Encoded, slots: Array) -> Encoded:
    """Writes all tokens, padding included, from each row's slot on. The slots must exist and be unused."""
    zero = jnp.int32(0)

    def write_row(row: Array, tokens: Array, slot: Array) -> Array:
        return lax.dynamic_update_slice(row, tokens, (len(tokens) * layer, zero, slot, zero))

    return jax.tree.map(lambda array, tokens: _each_row(write_row, array, tokens, slots), storage, new)


def write_run(storage: Encoded, layer: Array, new: Encoded, slots: Array, counts: Array) -> Encoded:
    """Writes the first `counts` tokens of each unpaged row from `slots` on.

    `dynamic_update_slice` would shift a run that sticks out back over live tokens, so the run is placed in
    range here, and the slots that it is not meant to change are given what they held.
    """
    zero = jnp.int32(0)

    def write(row: Array, tokens: Array, slot: Array, count: Array) -> Array:
        width = min(tokens.shape[2], row.shape[2])
        first = jnp.minimum(slot, row.shape[2] - width)
        starts = len(tokens) * layer, zero, first, zero
        old = lax.dynamic_slice(row, starts, (*tokens.shape[:2], width, tokens.shape[3]))
        places = jnp.arange(width, dtype=jnp.int32)
        nth = places - (slot - first)
        # One gather picks from both. With a select, XLA would spend a GPU launch on the mask.
        picks = jnp.where((nth >= 0) & (nth < count), width + nth, places)
        run = jnp.take(jnp.concatenate([old, tokens], axis=2), picks, axis=2, mode="clip")
        return lax.dynamic_update_slice(row, run, starts)

    return jax.tree.map(lambda array, tokens: _each_row(write, array, tokens, slots, counts), storage, new)


def _each_row(write: Callable[..., Array], *arrays: Array) -> Array:
    """`vmap(write)`. One row skips the `vmap`, whose scatter would cost a GPU a launch to check bounds."""
    if len(arrays[0]) == 1:
        return write(*(array[0] for array in arrays))[None]
    return jax.vmap(write)(*arrays)


def scatter(storage: Encoded, layers: Array, places: Places, new: Encoded, where: Array) -> Encoded:
    """Writes tokens `[..., planes, K, D]` to any places. The index arrays broadcast to `[...]`."""
    starts = _starts(new.data.shape[-3] * layers, _only(where, places, len(storage.data)))
    axes = tuple(range(starts.ndim - 1, starts.ndim + 2))
    numbers = lax.ScatterDimensionNumbers(axes, (0, 3), (0, 1, 2, 3))
    return jax.tree.map(
        lambda array, tokens: lax.scatter(array, starts, tokens, numbers, mode="drop"), storage, new
    )


def _only(where: Array, places: Places, num_pages: int) -> Places:
    """Moves unmarked places past the last page, where a scatter drops them. Page -1 would wrap around."""
    return places._replace(pages=jnp.where(where, places.pages, num_pages))


def gather(spec: Spec, storage: Encoded, layers: Array, places: Places) -> Encoded:
    """Reads tokens `[..., planes, K, D]` from any places."""
    starts = _starts(spec.planes * layers, places)
    axes = tuple(range(starts.ndim - 1, starts.ndim + 2))
    numbers = lax.GatherDimensionNumbers(axes, (0, 3), (0, 1, 2, 3))
    return jax.tree.map(
        lambda array: lax.gather(
            array, starts, numbers, (1, spec.planes, array.shape[2], 1, array.shape[4]), mode="clip"
        ),
        storage,
    )


def _starts(planes: Array, places: Places) -> Array:
    # The head axis is indexed too, at 0: XLA transposes an operand whose indexed axes do not come first.
    return jnp.stack(jnp.broadcast_arrays(places.pages, planes, jnp.int32(0), places.slots), axis=-1)


def copy_pages(storage: Encoded, copies: PageCopies) -> Encoded:
    """Copy-on-write, of all layers at once. It is rare, so this loops over the copies that are needed."""

    def copy(nth: Array, storage: Encoded) -> Encoded:
        def within(array: Array) -> Array:
            page = lax.optimization_barrier(lax.dynamic_index_in_dim(array, copies.source[nth]))
            return lax.dynamic_update_index_in_dim(array, page, copies.target[nth], 0)

        return jax.tree.map(within, storage)

    return lax.fori_loop(jnp.int32(0), copies.needed, copy, storage)
