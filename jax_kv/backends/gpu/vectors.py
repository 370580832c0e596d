"""Finding a store's keys and values from inside a kernel."""

import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.gpu.warp.lanes import Grid, Lanes, Ref
from jax_kv.backends.gpu.warp.warp import Warp
from jax_kv.cache.addressing import page_in_range
from jax_kv.cache.storage import Store

KEYS, VALUES = PLANES = 0, 1


class Table:
    """A ref to a page table, which can be indexed like an array."""

    def __init__(self, lanes: Lanes, ref: Ref):
        self._lanes = lanes
        self._ref = ref
        self.shape = ref.shape

    def __getitem__(self, index: tuple[Array, Array]) -> Array:
        return self._lanes.gather(self._ref, index[0] * self.shape[1] + index[1])


class Vectors:
    """A `Store` of refs, in any layout, as matrices with one key or value, or both, in each row."""

    def __init__(self, warp: Warp, store: Store):
        self.store = store
        self._planes = 2 if store.slot_major else store.keys.shape[1]
        self.layer: Array | int = 0
        if (layers := self._planes // store.planes) > 1:
            self.layer = jnp.clip(warp.lanes.gather(store.layer, 0), 0, layers - 1)
        self.stride = store.num_kv_heads if store.slot_major else 1  # The matrix rows between two slots.

    def matrix(self, plane: int) -> Ref:
        """The array that holds the keys (plane 0) or the values (plane 1)."""
        return self.store.values if plane == VALUES and self.store.slot_major else self.store.keys

    def key_index(self, lanes: Lanes, row: Array, head: Array, position: Array) -> Array:
        """The row of `matrix(KEYS)` that holds the key at `position`."""
        store = self.store
        heads = self.store.num_kv_heads
        page = row
        slot = lax.rem(position, store.slots)
        if store.table is not None:
            page = page_in_range(
                Table(lanes, store.table), row, lax.div(position, store.slots), store.keys.shape[0]
            )
        if store.slot_major:
            return (page * store.slots + slot) * heads + head
        return ((page * self._planes + store.planes * self.layer) * heads + head) * store.slots + slot

    def plane_shift(self, plane: Array | int) -> Array | int:
        """What is added to a key's index to reach the key (plane 0) or its value (plane 1)."""
        store = self.store
        return 0 if store.slot_major or store.joined else plane * (store.num_kv_heads * store.slots)

    def column(self, plane: int) -> int:
        """Where the key or the value begins in its row."""
        return self.store.joined.value_start if self.store.joined and plane == VALUES else 0

    def entry_of(self, row: Array, layers: int) -> Array:
        """The index of the row's entry for this layer in a flattened array `[B, layers]`."""
        return row if layers == 1 else row * layers + self.layer

    def key_offset(
        self, grid: Grid, row: Array, head: Array, shape: tuple[int, int], first: Array | int = 0
    ) -> Array:
        """A matrix with the segment's key offset in each of its rows, from feature `first` on."""
        offsets = self.store.key_offsets
        assert offsets is not None
        layers = offsets.shape[1] if offsets.ndim == 4 else 1
        index = self.entry_of(row, layers) * offsets.shape[-2] + head
        return grid.load(offsets, grid.full(shape[0], index), True, shape[1], first)

    def scale_index(self, key_index: Array, plane: Array | int) -> Array:
        assert self.store.scales is not None
        if self.store.scales.shape[-1] == 2:
            return 2 * key_index + plane
        return key_index + self.plane_shift(plane)
