"""The two kernels: one computes each block's partial results, and one merges those of each segment.

A block writes its part of a segment at index `block + segment`. From one part to the next, the block or
the segment goes up and neither goes down, so no two parts share an index.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_kv import compat
from jax_kv.backends.mosaic import arch
from jax_kv.backends.mosaic.arch import Ref, full, iota, per_row
from jax_kv.backends.mosaic.pipeline import Pipeline, PipelineState
from jax_kv.backends.mosaic.schedule import Cursor, LaunchShape, StreamKSchedule
from jax_kv.backends.mosaic.tiles import Gpu
from jax_kv.backends.operands import FLOOR, KeyRange, Store

_TINY = 1e-30  # The softmax's denominator for a query that saw no key. A real one is at least 1.
_LOG2_E = math.log2(math.e)


class Results(NamedTuple):
    out: Any  # [n, queries, D]
    lse: Any  # float32 [n, queries]; about FLOOR where no key was seen


class _Softmax(NamedTuple):
    acc: Array  # [queries, D]
    row_max: Array  # [queries]
    row_sum: Array  # [queries]

    @classmethod
    def empty(cls, shape: tuple[int, int], layout: Any) -> "_Softmax":
        rows = layout.reduce(1)
        return cls(full(shape, 0, layout), full(shape[:1], FLOOR, rows), full(shape[:1], 0, rows))

    def raised_to(self, row_max: Array) -> "_Softmax":
        row_max = jnp.maximum(self.row_max, row_max)
        decay = _exp(self.row_max - row_max)
        return _Softmax(self.acc * per_row(decay, self.acc), row_max, self.row_sum * decay)

    def store_out(self, target: Ref) -> None:
        out = self.acc * per_row(1 / jnp.maximum(self.row_sum, _TINY), self.acc)
        _store(target, out.astype(target.dtype))

    def store_lse(self, target: Ref) -> None:
        _store(target, self.row_max + jnp.log(jnp.maximum(self.row_sum, _TINY)))


def scratch(gpu: Gpu, launch: LaunchShape, store: Store, dtype: Any) -> dict[str, Any]:
    queries, dim = launch.tiles.block_q, store.keys.shape[-1]
    # wgmma needs one swizzle for both operands, so the weights take that of the values.
    parts = 64 // math.gcd(64, dim) if arch.Matmul(gpu, launch.tiles, dtype).wgmma else 1
    return {
        "queries": arch.shared((queries, dim), dtype),
        "weights": arch.shared((queries, launch.tiles.block_k), dtype, parts=parts),
        "staging": Pipeline.scratch(gpu, launch.tiles, store, dtype),
        **merge_scratch(launch),
    }


def merge_scratch(launch: LaunchShape) -> dict[str, Any]:
    return {"scanned": plgpu.SMEM((launch.items,), jnp.int32) if launch.scans_itself else None}


def partial_attention(
    gpu: Gpu,
    launch: LaunchShape,
    store: Store,
    inputs: tuple[Ref, Store, KeyRange, Any, Ref],
    partials: Results,
    *,
    queries: Ref,
    weights: Ref,
    staging: dict[str, Any],
    scanned: Ref,
) -> None:
    """Walks one block's share of the stream-K schedule with an online softmax."""
    packed, views, key_range, scoring, ends = inputs
    block = lax.axis_index("block")
    stream_k = _stream_k(gpu, launch, key_range, ends, scanned)
    stop = stream_k.start_of(block + 1)
    pipeline = Pipeline(gpu, stream_k, stop, store, views, staging)
    matmul = arch.Matmul(gpu, launch.tiles, packed.dtype)
    layout, shape = matmul.layout, weights.shape
    window = key_range.window()
    scoring = scoring._replace(  # Loaded once, rather than for every tile.
        scale=[scoring.scale[0]], softcap=None if scoring.softcap is None else [scoring.softcap[0]]
    )

    def walk_segment(carry: tuple[Cursor, PipelineState]) -> tuple[Cursor, PipelineState]:
        cursor, state = carry
        segment = stream_k.segment(cursor.head, cursor.item)
        visible_low, high = launch.visible(key_range, cursor.item)
        queries[...] = plgpu.load(packed.at[segment], layout=layout, optimized=False)
        tokens = lax.div(iota(shape, 0, layout) + launch.first_query(cursor.item), launch.group)
        diagonal = tokens - iota(shape, 1, layout) + key_range.position(launch.row(cursor.item))
        slopes = None
        if scoring.slopes is not None:
            slopes = plgpu.load(scoring.slopes.at[segment], layout=layout.reduce(1), optimized=False)
            slopes = per_row(slopes, diagonal)

        def take_tile(tile: Array, carry: tuple[_Softmax, PipelineState]) -> tuple[_Softmax, PipelineState]:
            softmax, state = carry
            first, low = pipeline.first_position(tile), jnp.maximum(visible_low, tile * launch.tiles.block_k)
            keys, values = pipeline.receive(state, cursor._replace(tile=tile), low, high)
            matmul.publish()
            scores = matmul.add(full(shape, 0, layout), queries, keys, transposed=True)

            positions, distance = iota(shape, 1, layout) + first, diagonal - first
            seen = (positions >= low) & (positions < high) & window.covers(distance)
            logits = jnp.where(seen, scoring.logits(scores, distance, slopes), -jnp.inf)
            acc, row_max, row_sum = softmax.raised_to(logits.max(axis=1))
            probabilities = _exp(logits - per_row(row_max, logits))

            weights[...] = probabilities.astype(weights.dtype)
            matmul.publish()
            acc = matmul.add(acc, weights, values)
            return _Softmax(acc, row_max, row_sum + probabilities.sum(axis=1)), pipeline.release(state)

        last = cursor.tile + jnp.minimum(cursor.segment_end, stop) - cursor.unit
        softmax = _Softmax.empty(queries.shape, layout)
        softmax, state = lax.fori_loop(cursor.tile, last, take_tile, (softmax, state))
        softmax.store_out(partials.out.at[block + segment])
        softmax.store_lse(partials.lse.at[block + segment])
        return stream_k.seek(cursor.segment_end), state

    cursor = stream_k.seek(stream_k.start_of(block))
    lax.while_loop(lambda carry: carry[0].unit < stop, walk_segment, (cursor, pipeline.start(cursor)))


def merge_partials(
    gpu: Gpu, launch: LaunchShape, inputs: tuple[KeyRange, Ref, Results], results: Results, *, scanned: Ref
) -> None:
    """Merges a strip of one segment's parts by their log-sum-exp. It reads only parts that a block wrote."""
    key_range, ends, partials = inputs
    segment = lax.axis_index("segment")
    stream_k = _stream_k(gpu, launch, key_range, ends, scanned)
    first_unit, end = stream_k.tiles_of(lax.div(segment, launch.items), lax.rem(segment, launch.items))
    first = stream_k.block_at(first_unit) + segment
    count = jnp.where(first_unit < end, stream_k.block_at(end - 1) + segment - first + 1, 0)
    queries, columns = launch.tiles.block_q, merged_columns(launch, partials.out.shape[-1])
    strip = lax.axis_index("strip")
    window = pl.ds(pl.multiple_of(strip * columns, columns), columns)
    layout = arch.Matmul(gpu, launch.tiles, results.out.dtype).layout
    # Several parts are loaded at once, as many as 64 registers hold, so that their latencies overlap.
    width = 2 if gpu.interpreted else max(1, 64 * 128 // (queries * columns))

    def take_parts(group: Array, softmax: _Softmax) -> _Softmax:
        offsets = [group * width + nth for nth in range(width)]
        indices = [first + jnp.minimum(offset, count - 1) for offset in offsets]
        lses = [plgpu.load(partials.lse.at[i], layout=layout.reduce(1), optimized=False) for i in indices]
        outs = [plgpu.load(partials.out.at[i, :, window], layout=layout, optimized=False) for i in indices]
        for offset, lse, out in zip(offsets, lses, outs, strict=True):
            lse += jnp.where(offset < count, 0.0, -jnp.inf)  # Offsets past the end reloaded the last part.
            acc, row_max, row_sum = softmax.raised_to(lse)
            weight = _exp(lse - row_max)
            softmax = _Softmax(acc + out * per_row(weight, out), row_max, row_sum + weight)
        return softmax

    groups = lax.div(count + width - 1, width)
    softmax = lax.fori_loop(0, groups, take_parts, _Softmax.empty((queries, columns), layout))
    softmax.store_out(results.out.at[segment, :, window])
    pl.when(strip == 0)(lambda: softmax.store_lse(results.lse.at[segment]))


def merged_columns(launch: LaunchShape, dim: int) -> int:
    """The features that one block merges. Few segments have many parts each, so they are cut into strips."""
    return math.gcd(dim, 32) if 4 * launch.segments <= launch.blocks else dim


def _stream_k(gpu: Gpu, launch: LaunchShape, key_range: KeyRange, ends: Ref, scanned: Ref) -> StreamKSchedule:
    if ends is not None:
        return StreamKSchedule(launch, key_range, ends)

    def scan(item: Array, end: Array) -> Array:
        end += launch.cost(key_range, item)
        scanned[item] = end  # Every thread stores the same number, so none waits for another.
        return end

    unroll = 1 if gpu.interpreted else max(n for n in range(1, 9) if launch.items % n == 0)
    lax.fori_loop(0, launch.items, scan, jnp.int32(0), unroll=unroll)
    return StreamKSchedule(launch, key_range, scanned)


def _exp(x: Array) -> Array:
    return jnp.exp2(x * _LOG2_E)


def _store(target: Ref, value: Array) -> None:
    """A store to global memory straight from the accumulator's layout, whole sectors at a time."""
    if compat.LACKS_MOSAIC_STORE:
        target[...] = value
    else:
        plgpu.store(target, value, optimized=False)
