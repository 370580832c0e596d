"""The stream of key and value tiles through a block's shared memory.

A fetch cursor runs `stages` tiles ahead of the computation, across the ends of segments, and stops at the
end of the block's share: every copy that is started is awaited.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_kv.backends.mosaic import arch, tiles
from jax_kv.backends.mosaic.arch import Ref
from jax_kv.backends.mosaic.schedule import Cursor, StreamKSchedule
from jax_kv.backends.mosaic.tiles import Gpu, Tiles
from jax_kv.backends.operands import Store

_NAMES = ("keys", "values")


class PipelineState(NamedTuple):
    ahead: Cursor  # The next tile to fetch.
    fetched: Array
    used: Array


class Pipeline:
    @staticmethod
    def scratch(gpu: Gpu, sizes: Tiles, store: Store, dtype: Any) -> dict[str, Any]:
        """The shared memory that the constructor is given."""
        tile, parts = (sizes.block_k, store.keys.shape[-1]), tiles.column_parts(gpu, store)
        return {
            "staged": [arch.shared((sizes.stages, *tile), store.keys.dtype, parts=parts) for _ in _NAMES],
            "expanded": None if store.scales is None else [arch.shared(tile, dtype) for _ in _NAMES],
            "barriers": _copies(gpu, sizes, store).barriers(),
        }

    def __init__(
        self,
        gpu: Gpu,
        stream_k: StreamKSchedule,
        stop: Array,
        store: Store,
        views: Store,
        scratch: dict[str, Any],
    ):
        """`store` gives the shapes; `views` are references to its arrays as `launch` flattens them."""
        self._stream_k, self._stop, self._store, self._views = stream_k, stop, store, views
        self._staged, self._expanded = scratch["staged"], scratch["expanded"]
        self._barriers = scratch["barriers"]
        self._stages, self._keys = stream_k.launch.tiles.stages, stream_k.launch.tiles.block_k
        self._piece = tiles.piece(store, self._keys)
        self._pieces = [(part, offset) for offset in range(0, self._keys, self._piece) for part in (0, 1)]
        self._copies = _copies(gpu, stream_k.launch.tiles, store)
        self._layer = None if views.layer is None else views.layer[0]

    def start(self, cursor: Cursor) -> PipelineState:
        empty = PipelineState(cursor, jnp.int32(0), jnp.int32(0))
        return lax.fori_loop(0, self._stages, lambda _, state: self._fetch(state), empty)

    def first_position(self, tile: Array) -> Array:
        """A last tile that would stick out of its row is moved back, and then repeats some keys."""
        if self._store.pages_a_row > 1 or self._store.slots % self._keys == 0:
            return tile * self._keys
        return jnp.minimum(tile * self._keys, self._store.slots - self._keys)

    def receive(self, state: PipelineState, cursor: Cursor, low: Array, high: Array) -> tuple[Ref, Ref]:
        """The next tile's keys and values, with zeros for values outside positions `low .. high - 1`.

        A zero weight would not cancel a NaN left in an unused slot.
        """
        stage, first = lax.rem(state.used, self._stages), self.first_position(cursor.tile)
        keys, values = (buffers.at[stage] for buffers in self._staged)
        if self._expanded is None:
            self._copies.wait(self._barriers, stage, state.fetched - state.used)
        else:
            scales = [self._scales(cursor, *piece) for piece in self._pieces]  # In flight during the wait.
            self._copies.wait(self._barriers, stage, state.fetched - state.used)
            for (part, offset), scale in zip(self._pieces, scales, strict=True):
                self._expand(part, stage, offset, scale)
            keys, values = self._expanded

        @pl.when((first < low) | (first + self._keys > high))
        def _() -> None:
            layout = _layout(self._keys)
            positions = arch.iota(values.shape, 0, layout) + first
            live = (positions >= low) & (positions < high)
            values[...] = jnp.where(live, plgpu.load(values, layout=layout), 0)

        return keys, values

    def release(self, state: PipelineState) -> PipelineState:
        """Refills the stage of the tile that was last received."""
        self._copies.release()
        return self._fetch(state._replace(used=state.used + 1))

    def _fetch(self, state: PipelineState) -> PipelineState:
        def fetch() -> PipelineState:
            stage = lax.rem(state.fetched, self._stages)
            # All pages are looked up first, since each copy waits for what came before it.
            starts = [self._locate(state.ahead, *piece) for piece in self._pieces]
            for (part, offset), start in zip(self._pieces, starts, strict=True):
                source = (self._views.keys, self._views.values)[part]
                target = self._staged[part].at[stage, pl.ds(offset, self._piece)]
                self._copies.start(_NAMES[part], source, start, target, self._barriers, stage)
            return PipelineState(self._stream_k.next(state.ahead), state.fetched + 1, state.used)

        return lax.cond(state.ahead.unit < self._stop, fetch, lambda: state)

    def _locate(self, cursor: Cursor, part: int, offset: int) -> tuple[Array, Array, Any]:
        """Where a piece of a tile starts in the flattened keys (part 0) or values (part 1)."""
        store, position = self._store, self.first_position(cursor.tile) + offset
        page = store.page(
            self._stream_k.launch.row(cursor.item), lax.div(position, store.slots), self._views.table
        )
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
        target[rows] = (vectors * arch.per_row(scales, vectors)).astype(target.dtype)


def _layout(rows: int) -> Any:
    """A register layout for that many keys, whichever 16-bit dtype they have."""
    return plgpu.Layout.MMA_ACC(jnp.bfloat16, m_warps=rows // 16)


def _copies(gpu: Gpu, sizes: Tiles, store: Store) -> arch.AsyncCopies:
    return arch.AsyncCopies(gpu, sizes.stages, 2 * sizes.block_k // tiles.piece(store, sizes.block_k))
