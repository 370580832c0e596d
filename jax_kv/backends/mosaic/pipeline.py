"""The stream of key and value tiles through a block's shared memory.

A fetch cursor runs `stages` tiles ahead of the computation, across the ends of segments, and stops at the
end of the block's share: every copy that is started is awaited.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_kv.backends.mosaic import seams, tiles
from jax_kv.backends.mosaic.schedule import Cursor, Line
from jax_kv.backends.mosaic.seams import Ref
from jax_kv.backends.mosaic.tiles import Gpu, Tiles
from jax_kv.backends.operands import Store

_NAMES = ("keys", "values")


class Flow(NamedTuple):
    ahead: Cursor  # The next tile to fetch.
    fetched: Array
    used: Array


class Pipeline:
    @staticmethod
    def scratch(gpu: Gpu, sizes: Tiles, store: Store, dtype: Any) -> dict[str, Any]:
        """The shared memory that the constructor is given."""
        tile, parts = (sizes.keys, store.keys.shape[-1]), tiles.column_parts(gpu, store)
        return {
            "staged": [seams.shared((sizes.stages, *tile), store.keys.dtype, parts=parts) for _ in _NAMES],
            "expanded": None if store.scales is None else [seams.shared(tile, dtype) for _ in _NAMES],
            "barriers": _copies(gpu, sizes, store).barriers(),
        }

    def __init__(
        self, gpu: Gpu, line: Line, stop: Array, store: Store, views: Store, scratch: dict[str, Any]
    ):
        """`store` gives the shapes; `views` are references to its arrays as `launch` flattens them."""
        self._line, self._stop, self._store, self._views = line, stop, store, views
        self._staged, self._expanded = scratch["staged"], scratch["expanded"]
        self._barriers = scratch["barriers"]
        self._stages, self._keys = line.work.tiles.stages, line.work.tiles.keys
        self._piece = tiles.piece(store, self._keys)
        self._pieces = [(part, offset) for offset in range(0, self._keys, self._piece) for part in (0, 1)]
        self._copies = _copies(gpu, line.work.tiles, store)
        self._layer = None if views.layer is None else views.layer[0]

    def start(self, cursor: Cursor) -> Flow:
        empty = Flow(cursor, jnp.int32(0), jnp.int32(0))
        return lax.fori_loop(0, self._stages, lambda _, flow: self._fetch(flow), empty)

    def first_position(self, tile: Array) -> Array:
        """A last tile that would stick out of its row is moved back, and then repeats some keys."""
        if self._store.pages_a_row > 1 or self._store.slots % self._keys == 0:
            return tile * self._keys
        return jnp.minimum(tile * self._keys, self._store.slots - self._keys)

    def receive(self, flow: Flow, cursor: Cursor, low: Array, high: Array) -> tuple[Ref, Ref]:
        """The next tile's keys and values, with zeros for values outside positions `low .. high - 1`.

        A zero weight would not cancel a NaN left in an unused slot.
        """
        stage, first = lax.rem(flow.used, self._stages), self.first_position(cursor.tile)
        keys, values = (buffers.at[stage] for buffers in self._staged)
        if self._expanded is None:
            self._copies.wait(self._barriers, stage, flow.fetched - flow.used)
        else:
            scales = [self._scales(cursor, *piece) for piece in self._pieces]  # In flight during the wait.
            self._copies.wait(self._barriers, stage, flow.fetched - flow.used)
            for (part, offset), scale in zip(self._pieces, scales, strict=True):
                self._expand(part, stage, offset, scale)
            keys, values = self._expanded

        @pl.when((first < low) | (first + self._keys > high))
        def _() -> None:
            layout = _layout(self._keys)
            positions = seams.iota(values.shape, 0, layout) + first
            live = (positions >= low) & (positions < high)
            values[...] = jnp.where(live, plgpu.load(values, layout=layout), 0)

        return keys, values

    def release(self, flow: Flow) -> Flow:
        """Refills the stage of the tile that was last received."""
        self._copies.release()
        return self._fetch(flow._replace(used=flow.used + 1))

    def _fetch(self, flow: Flow) -> Flow:
        def fetch() -> Flow:
            stage = lax.rem(flow.fetched, self._stages)
            # All pages are looked up first, since each copy waits for what came before it.
            starts = [self._locate(flow.ahead, *piece) for piece in self._pieces]
            for (part, offset), start in zip(self._pieces, starts, strict=True):
                source = (self._views.keys, self._views.values)[part]
                target = self._staged[part].at[stage, pl.ds(offset, self._piece)]
                self._copies.start(_NAMES[part], source, start, target, self._barriers, stage)
            return Flow(self._line.next(flow.ahead), flow.fetched + 1, flow.used)

        return lax.cond(flow.ahead.unit < self._stop, fetch, lambda: flow)

    def _locate(self, cursor: Cursor, part: int, offset: int) -> tuple[Array, Array, Any]:
        """Where a piece of a tile starts in the flattened keys (part 0) or values (part 1)."""
        store, position = self._store, self.first_position(cursor.tile) + offset
        page = store.page(self._line.work.row(cursor.item), lax.div(position, store.slots), self._views.table)
        slot = pl.multiple_of(lax.rem(position, store.slots), 8)
        dim = store.keys.shape[-1]
        if self._layer is None:
            return page, slot, pl.multiple_of(cursor.head * dim, dim)
        plane = page * store.keys.shape[1] + 2 * self._layer + part
        return plane * store.num_kv_heads + cursor.head, slot, 0

    def _scales(self, cursor: Cursor, part: int, offset: int) -> Array:
        matrix, slot, _ = self._locate(cursor, part, offset)
        scales: Ref = self._views.scales
        piece = scales.at[matrix, pl.ds(slot, self._piece)]
        return plgpu.load(piece, layout=_layout(self._piece).reduce(1), optimized=False)

    def _expand(self, part: int, stage: Array, offset: int, scales: Array) -> None:
        rows, target = pl.ds(offset, self._piece), self._expanded[part]
        data = plgpu.load(self._staged[part].at[stage, rows], layout=_layout(self._piece), optimized=False)
        if data.dtype == jnp.int8:
            # Added to the bits of 1.5 * 2^23, an integer lands in the mantissa. A conversion is far slower.
            vectors = lax.bitcast_convert_type(data.astype(jnp.int32) + 0x4B400000, jnp.float32) - 1.5 * 2**23
        else:
            vectors = lax.bitcast_convert_type(data, jnp.float8_e4m3fn).astype(jnp.float32)
        target[rows] = (vectors * seams.per_row(scales, vectors)).astype(target.dtype)


def _layout(rows: int) -> Any:
    """A register layout for that many keys, whichever 16-bit dtype they have."""
    return plgpu.Layout.MMA_ACC(jnp.bfloat16, m_warps=rows // 16)


def _copies(gpu: Gpu, sizes: Tiles, store: Store) -> seams.Copies:
    return seams.Copies(gpu, sizes.stages, 2 * sizes.keys // tiles.piece(store, sizes.keys))
