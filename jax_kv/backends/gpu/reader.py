"""What a warp reads of a `Problem`: where keys lie, and its rows and queries."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.attention.visibility import UNBOUNDED, Visibility
from jax_kv.backends.gpu import rotary
from jax_kv.backends.gpu.problem import Problem, read_mask
from jax_kv.backends.gpu.warp.kernel import PIECE, Ref
from jax_kv.backends.gpu.warp.lanes import Grid, Lanes
from jax_kv.backends.gpu.warp.warp import Warp
from jax_kv.cache.pages import page_in_range
from jax_kv.cache.storage import Store

KEYS = 0
VALUES = 1
PLANES = KEYS, VALUES


def locate_entry(row: Array, layer: Array | int, layers: int) -> Array:
    """The index of a row's entry for a layer, in a flattened array `[B, layers]`."""
    return row if layers == 1 else row * layers + layer


class TableView:
    """A ref to a page table, which can be indexed like an array."""

    def __init__(self, lanes: Lanes, ref: Ref):
        self._lanes = lanes
        self._ref = ref
        self.shape = ref.shape

    def __getitem__(self, index: tuple[Array, Array]) -> Array:
        return self._lanes.gather(self._ref, index[0] * self.shape[1] + index[1])


class StoreView:
    """A `Store` of refs, in any layout, as matrices with one key or value, or both, in each row."""

    def __init__(self, warp: Warp, store: Store):
        self.store = store
        self._planes = 2 if store.slot_major else store.keys.shape[1]
        self.layer: Array | int = 0
        layers = self._planes // store.planes
        if layers > 1:
            assert store.layer is not None
            self.layer = jnp.clip(warp.lanes.gather(store.layer, 0), 0, layers - 1)
        self.stride = store.num_kv_heads if store.slot_major else 1  # The matrix rows between two slots.

    def matrix_of(self, plane: int) -> Ref:
        """The array that holds the keys (plane 0) or the values (plane 1)."""
        return self.store.values if plane == VALUES and self.store.slot_major else self.store.keys

    def locate_key(self, lanes: Lanes, row: Array, head: Array, position: Array) -> Array:
        """The row of `matrix_of(KEYS)` that holds the key at `position`."""
        store = self.store
        heads = self.store.num_kv_heads
        page = row
        slot = lax.rem(position, store.slots)
        if store.table is not None:
            table = TableView(lanes, store.table)
            page = page_in_range(table, row, lax.div(position, store.slots), store.keys.shape[0])
        if store.slot_major:
            return (page * store.slots + slot) * heads + head
        return ((page * self._planes + store.planes * self.layer) * heads + head) * store.slots + slot

    def shift_of(self, plane: Array | int) -> Array | int:
        """What is added to a key's index to reach the key (plane 0) or its value (plane 1)."""
        store = self.store
        return 0 if store.slot_major or store.joined else plane * (store.num_kv_heads * store.slots)

    def columns_of(self, plane: int) -> range:
        """Where the key or the value lies in its row."""
        joined = self.store.joined
        if joined is None:
            return range(self.store.keys.shape[-1])
        start = joined.value_start if plane == VALUES else 0
        return range(start, start + joined.widths[plane])

    def load_key_offset(
        self, grid: Grid, row: Array, head: Array, shape: tuple[int, int], first: Array | int = 0
    ) -> Array:
        """A matrix with the group's key offset in each of its rows, from feature `first` on."""
        offsets = self.store.key_offsets
        assert offsets is not None
        layers = offsets.shape[1] if offsets.ndim == 4 else 1
        index = locate_entry(row, self.layer, layers) * offsets.shape[-2] + head
        return grid.load(offsets, grid.full(shape[0], index), True, shape[1], first)

    def locate_scale(self, key_index: Array, plane: Array | int) -> Array:
        assert self.store.scales is not None
        if self.store.scales.shape[-1] == 2:
            return 2 * key_index + plane
        return key_index + self.shift_of(plane)


class RowView(NamedTuple):
    """Scalars that describe one row, or vectors that describe many."""

    number: Array
    visibility: Visibility  # Of this row alone, as row 0. `end` includes the new keys.
    stored: Array  # The position after the stored keys.
    marks: Array | None  # The row of `mask`, as bits.

    @property
    def query_count(self) -> Array:
        return self.visibility.query_counts[0]


class QueryPlaces(NamedTuple):
    """Where some of a group's queries lie, and what they see."""

    exist: Array  # False past the group's last query.
    real: Array  # False at padding too.
    head: Array
    vector: Array  # The index among the `B * T * H` vectors of `Problem.query`.
    lse_index: Array
    position: Array
    low: Array  # A query sees the positions low .. high - 1.
    high: Array
    mask_row: Array | None  # The index among the rows of the chunk mask.


def box(value: Array) -> Array:
    """A list of one value. `Visibility` and `Scoring` index it with 0, which a warp cannot do to an array."""
    return cast(Array, [value])


class Reader:
    """Reads a problem's scalars once, and then its rows and queries as they are asked for.

    With `short_rows_only`, a long packed row seems to have no queries.
    """

    def __init__(self, warp: Warp, problem: Problem, *, short_rows_only: bool = False):
        self.problem = problem
        self._hides_long_rows = short_rows_only and problem.is_packed
        self._lanes = warp.lanes
        self.stored = StoreView(warp, problem.store)
        self.new = None if problem.new is None else StoreView(warp, problem.new)
        self.key_rotation = problem.rotation if problem.new is not None and problem.new.slot_major else None
        self._window = jax.tree.map(lambda ref: self._lanes.gather(ref, 0), problem.visibility.window)
        self.scale = self._lanes.gather(problem.scoring.scale, 0)
        softcap = problem.scoring.softcap
        self.softcap = None if softcap is None else self._lanes.gather(softcap, 0)

    def _read_boxed(self, ref: Ref | None, index: Array) -> Array | None:
        return None if ref is None else box(self._lanes.gather(ref, index))

    def read_row(self, number: Array) -> RowView:
        """Whatever the arrays hold, the row's positions are safe to read."""
        problem = self.problem
        lanes = self._lanes
        tokens = problem.query.shape[1]
        store = problem.store
        given = problem.visibility
        layers = given.end.shape[1] if given.end.ndim == 2 else 1
        stored = lanes.gather(given.end, locate_entry(number, self.stored.layer, layers))
        stored = jnp.clip(stored, 0, store.slots_a_row if store.slot_major else UNBOUNDED)
        marks = None
        real = number * 0 + tokens
        if problem.mask is not None:
            marks, real, _ = read_mask(lanes, problem.mask, number)
        end = stored
        if problem.new is not None:
            end += problem.new.slots if marks is None else real
        start = jnp.maximum(stored - store.slots_a_row, 0)  # A ring's older keys are gone.
        if given.start is not None:
            start = jnp.maximum(start, lanes.gather(given.start, number))
        queries = real if given.query_counts is None else lanes.gather(given.query_counts, number)
        if self._hides_long_rows:
            queries = jnp.where(queries > problem.tokens, 0, queries)
        visibility = Visibility(
            end=box(end),
            query_counts=box(queries),
            start=box(start),
            origin=self._read_boxed(given.origin, number),
            window=self._window,
            packed_at=self._read_boxed(given.packed_at, number),
        )
        return RowView(number, visibility, stored, marks)

    def piece_of(self, row: RowView, position: Array) -> Array:
        """Where the piece of keys that holds `position` begins. No piece crosses the end of a page or a ring.

        Rows with a `start` and no pages count their pieces from that start. So in a packed batch, a row's
        tiles and its rounding do not depend on the rows before it.
        """
        if self.problem.visibility.start is None or self.problem.store.pages_a_row > 1:
            return position & -PIECE
        assert row.visibility.start is not None
        begins = position - ((position - row.visibility.start[0]) & PIECE - 1)
        return jnp.maximum(begins, 0)  # A row that sees no key asks for position 0, before its start.

    def load_queries(self, grid: Grid, queries: QueryPlaces, columns: int, first: Array | int = 0) -> Array:
        """The vectors of these queries, and zeros for those that are not real."""
        problem = self.problem
        return rotary.load(
            grid, problem.query, queries.vector, queries.real, columns, problem.rotation, first=first
        )

    def locate_queries(self, lanes: Lanes, row: RowView, kv_head: Array, nth: Array) -> QueryPlaces:
        """The `nth` queries of a group."""
        problem = self.problem
        _, tokens, heads, _ = self.problem.query.shape
        token = lax.div(nth, problem.heads_a_group)
        head = kv_head * problem.heads_a_group + lax.rem(nth, problem.heads_a_group)
        starts = row.visibility.packed_at
        mask = problem.visibility.chunk_mask
        exist = nth < (problem.queries_a_group if starts is None else row.query_count * problem.heads_a_group)
        rank = token
        real = exist
        if problem.ranks is not None:
            rank = lanes.gather(problem.ranks, row.number * tokens + token, exist)
            real &= rank >= 0
        elif row.marks is not None:
            rank = sum(((token > n).astype(jnp.int32) & row.marks >> n for n in range(tokens - 1)), token * 0)
            real &= row.marks >> jnp.minimum(token, tokens) & 1 != 0
        depth = rank
        stop = rank + 1
        mask_row = None
        if mask is not None:
            mask_row = row.number * tokens + jnp.where(real, rank, 0)
            depth = lanes.gather(mask.depths, mask_row)
            stop = lanes.gather(mask.stops, mask_row)
        low, high = row.visibility.key_range(0, jnp.where(real, depth, tokens), stop)
        batch_row = row.number if starts is None else 0  # Packed rows all lie in row 0 of the queries.
        if starts is not None:
            token = starts[0] + token
        vector = (batch_row * tokens + token) * heads + head
        lse_index = (batch_row * heads + head) * tokens + token
        position = row.visibility.first_position(0) + depth
        return QueryPlaces(exist, real, head, vector, lse_index, position, low, high, mask_row)
