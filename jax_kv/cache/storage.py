"""Moving tokens in and out of storage, in place, and the `Store` through which back ends read them.

No write ever starts out of range.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.cache import pages
from jax_kv.cache.admission import Admitted
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.pages import PageCopies, Places
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import Joined, Spec
from jax_kv.cache.state import State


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
    def of(cls, spec: Spec, encoded: Encoded, layer: Array, table: Array | None = None) -> "Store":
        """One layer of a `KVCache`'s storage."""
        return cls(encoded.data, encoded.data, encoded.scales, layer, table, spec.joined, encoded.offsets)

    def to_encoded(self) -> Encoded:
        """The reverse of `of`."""
        return Encoded(self.keys, self.scales, self.key_offsets)

    @property
    def values_in_keys(self) -> bool:
        return self.joined is not None and self.joined.value_start == 0

    @property
    def values_have_offsets(self) -> bool:
        """MLA's values are the start of its keys, so they share the keys' scales and offsets."""
        return self.key_offsets is not None and self.values_in_keys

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
        return pages.page_in_range(self.table, row, index, len(self.keys))


def write_chunk(
    spec: Spec, state: State, layer: Array, admitted: Admitted, chunk: Chunk, new: Encoded
) -> State:
    """Copies the pages that the admitted rows must not share, then stores those rows' encoded tokens."""
    stored = state.storage
    if admitted.copies is not None:
        stored = copy_pages(stored, admitted.copies)
    lengths = admitted.lengths
    contiguous = not spec.page_size and chunk.packing is None  # Such writes are cheaper than a scatter.
    spare_slots = 1 if spec.ring else spec.slots - spec.capacity
    if contiguous and chunk.tokens <= spare_slots:
        stored = _write_into_free_slots(stored, layer, new, lengths % spec.slots if spec.ring else lengths)
    elif contiguous and not spec.ring:
        stored = _write_run(stored, layer, new, lengths, admitted.counts)
    else:
        places, kept = _locate_chunk(spec, state.metadata.table, admitted, chunk)
        tokens_first = new.map_tokens(lambda array: jnp.moveaxis(array, 3, 1))
        stored = scatter(stored, layer, places, tokens_first, kept)
    return state._replace(storage=stored)


def _locate_chunk(spec: Spec, table: Array | None, admitted: Admitted, chunk: Chunk) -> tuple[Places, Array]:
    """Where each encoded token goes, and whether it is to be stored."""
    nth = jnp.arange(chunk.tokens, dtype=jnp.int32)[None] if chunk.packing is None else chunk.ranks
    rows = chunk.broadcast_to_tokens(jnp.arange(chunk.batch, dtype=jnp.int32))
    positions = chunk.broadcast_to_tokens(admitted.lengths) + nth
    counts = chunk.broadcast_to_tokens(admitted.counts)
    # Of a chunk that is longer than its ring, only the last tokens are stored.
    kept = (nth < counts) & (nth >= jnp.maximum(counts - spec.slots * spec.pages_a_row, 0))
    return pages.locate(table, rows, positions, spec.slots), kept


def _write_into_free_slots(storage: Encoded, layer: Array, new: Encoded, first_slots: Array) -> Encoded:
    """Decode's write: all tokens, padding included, from each row's first slot on, into unused slots."""
    zero = jnp.int32(0)

    def write_row(row: Array, tokens: Array, slot: Array) -> Array:
        return lax.dynamic_update_slice(row, tokens, (len(tokens) * layer, zero, slot, zero))

    return storage.map_tokens(lambda array, tokens: _map_rows(write_row, array, tokens, first_slots), new)


def _write_run(storage: Encoded, layer: Array, new: Encoded, first_slots: Array, counts: Array) -> Encoded:
    """Writes the first `counts` tokens of each unpaged row from its first slot on.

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

    return storage.map_tokens(lambda array, tokens: _map_rows(write, array, tokens, first_slots, counts), new)


def _map_rows(write: Callable[..., Array], *arrays: Array) -> Array:
    """`vmap(write)`. One row skips the `vmap`, whose scatter would cost a GPU a launch to check bounds."""
    if len(arrays[0]) == 1:
        return write(*(array[0] for array in arrays))[None]
    return jax.vmap(write)(*arrays)


def scatter(storage: Encoded, layers: Array, places: Places, new: Encoded, where: Array) -> Encoded:
    """Writes tokens `[..., planes, K, D]` to any places. The index arrays broadcast to `[...]`."""
    # Unmarked tokens go past the last page, where a scatter drops them. Page -1 would wrap around.
    places = places._replace(pages=jnp.where(where, places.pages, len(storage.data)))
    starts = _stack_indices(new.data.shape[-3] * layers, places)
    axes = tuple(range(starts.ndim - 1, starts.ndim + 2))
    numbers = lax.ScatterDimensionNumbers(axes, (0, 3), (0, 1, 2, 3))
    return storage.map_tokens(
        lambda array, tokens: lax.scatter(array, starts, tokens, numbers, mode="drop"), new
    )


def gather(spec: Spec, storage: Encoded, layers: Array, places: Places) -> Encoded:
    """Reads tokens `[..., planes, K, D]` from any places."""
    starts = _stack_indices(spec.planes * layers, places)
    axes = tuple(range(starts.ndim - 1, starts.ndim + 2))
    numbers = lax.GatherDimensionNumbers(axes, (0, 3), (0, 1, 2, 3))

    def gather_from(array: Array) -> Array:
        sizes = 1, spec.planes, array.shape[2], 1, array.shape[4]
        return lax.gather(array, starts, numbers, sizes, mode="clip")

    return storage.map_tokens(gather_from)


def read_entries(spec: Spec, state: State, rows: Array, layers: Array, positions: Array) -> Encoded:
    """The entries at these `positions`, without the copies of heads. The other indices broadcast to them."""
    places = pages.locate(state.metadata.table, rows, positions, spec.slots)
    entries = gather(spec, state.storage.narrow(layers, rows), layers, places)
    return jax.tree.map(lambda array: lax.slice_in_dim(array, 0, None, spec.head_copies, axis=-2), entries)


def _stack_indices(planes: Array, places: Places) -> Array:
    # The head axis is indexed too, at 0: XLA transposes an operand whose indexed axes do not come first.
    return jnp.stack(jnp.broadcast_arrays(places.pages, planes, jnp.int32(0), places.slots), axis=-1)


def copy_pages(storage: Encoded, copies: PageCopies) -> Encoded:
    """Copy-on-write, of all layers at once. It is rare, so this loops over the copies that are needed."""

    def copy(nth: Array, storage: Encoded) -> Encoded:
        def copy_page(array: Array) -> Array:
            page = lax.optimization_barrier(lax.dynamic_index_in_dim(array, copies.source[nth]))
            return lax.dynamic_update_index_in_dim(array, page, copies.target[nth], 0)

        return storage.map_tokens(copy_page)

    return lax.fori_loop(jnp.int32(0), copies.needed, copy, storage)
