"""The two kernels: one computes each block's partial results, and one merges those of each segment.

A block writes its part of a segment at index `block + segment`. Both only grow along the line, so no two
parts share an index.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_kv.backends.mosaic import seams
from jax_kv.backends.mosaic.pipeline import Flow, Pipeline
from jax_kv.backends.mosaic.schedule import Cursor, Line, Work
from jax_kv.backends.mosaic.seams import Ref, full, iota, per_row
from jax_kv.backends.mosaic.tiles import Gpu
from jax_kv.backends.operands import FLOOR, Spans, Store

_TINY = 1e-30  # Stands in for the total of a query that saw no key. Any other total is at least 1.
_LOG2_E = math.log2(math.e)


class Results(NamedTuple):
    out: Any  # [n, queries, D]
    lse: Any  # float32 [n, queries]; about FLOOR where no key was seen


class _Softmax(NamedTuple):
    weighted: Array  # [queries, D]
    peak: Array  # [queries]
    total: Array  # [queries]

    @classmethod
    def empty(cls, shape: tuple[int, int], layout: Any) -> "_Softmax":
        rows = layout.reduce(1)
        return cls(full(shape, 0, layout), full(shape[:1], FLOOR, rows), full(shape[:1], 0, rows))

    def raised_to(self, peak: Array) -> "_Softmax":
        peak = jnp.maximum(self.peak, peak)
        decay = _exp(self.peak - peak)
        return _Softmax(self.weighted * per_row(decay, self.weighted), peak, self.total * decay)

    def store_out(self, target: Ref) -> None:
        out = self.weighted * per_row(1 / jnp.maximum(self.total, _TINY), self.weighted)
        _store(target, out.astype(target.dtype))

    def store_lse(self, target: Ref) -> None:
        _store(target, self.peak + jnp.log(jnp.maximum(self.total, _TINY)))


def scratch(gpu: Gpu, work: Work, store: Store, dtype: Any) -> dict[str, Any]:
    queries, dim = work.tiles.queries, store.keys.shape[-1]
    # wgmma needs one swizzle for both operands, so the weights take that of the values.
    parts = 64 // math.gcd(64, dim) if seams.Products(gpu, work.tiles, dtype).wgmma else 1
    return {
        "queries": seams.shared((queries, dim), dtype),
        "weights": seams.shared((queries, work.tiles.keys), dtype, parts=parts),
        "stream": Pipeline.scratch(gpu, work.tiles, store, dtype),
        **merge_scratch(work),
    }


def merge_scratch(work: Work) -> dict[str, Any]:
    return {"scanned": plgpu.SMEM((work.items,), jnp.int32) if work.scans_itself else None}


def attend(
    gpu: Gpu,
    work: Work,
    store: Store,
    inputs: tuple[Ref, Store, Spans, Any, Ref],
    partials: Results,
    *,
    queries: Ref,
    weights: Ref,
    stream: dict[str, Any],
    scanned: Ref,
) -> None:
    """Walks one block's share of the line with an online softmax."""
    packed, views, spans, scoring, ends = inputs
    block = lax.axis_index("block")
    line = _line(gpu, work, spans, ends, scanned)
    stop = line.start_of(block + 1)
    pipeline = Pipeline(gpu, line, stop, store, views, stream)
    products = seams.Products(gpu, work.tiles, packed.dtype)
    layout, shape = products.layout, weights.shape
    left, right = spans.reach()
    scoring = scoring._replace(  # Loaded once, rather than for every tile.
        scale=[scoring.scale[0]], softcap=None if scoring.softcap is None else [scoring.softcap[0]]
    )

    def walk_segment(carry: tuple[Cursor, Flow]) -> tuple[Cursor, Flow]:
        cursor, flow = carry
        segment = line.segment(cursor.head, cursor.item)
        visible_low, high = work.visible(spans, cursor.item)
        queries[...] = plgpu.load(packed.at[segment], layout=layout, optimized=False)
        tokens = lax.div(iota(shape, 0, layout) + work.first_query(cursor.item), work.group)
        diagonal = tokens - iota(shape, 1, layout) + spans.position(work.row(cursor.item))
        slopes = None
        if scoring.slopes is not None:
            slopes = plgpu.load(scoring.slopes.at[segment], layout=layout.reduce(1), optimized=False)
            slopes = per_row(slopes, diagonal)

        def take_tile(tile: Array, carry: tuple[_Softmax, Flow]) -> tuple[_Softmax, Flow]:
            softmax, flow = carry
            first, low = pipeline.first_position(tile), jnp.maximum(visible_low, tile * work.tiles.keys)
            keys, values = pipeline.receive(flow, cursor._replace(tile=tile), low, high)
            products.publish()
            scores = products.add(full(shape, 0, layout), queries, keys, transposed=True)

            positions, distance = iota(shape, 1, layout) + first, diagonal - first
            seen = (positions >= low) & (positions < high) & (distance <= left) & (distance >= -right)
            logits = jnp.where(seen, scoring.logits(scores, distance, slopes), -jnp.inf)
            weighted, peak, total = softmax.raised_to(logits.max(axis=1))
            probabilities = _exp(logits - per_row(peak, logits))

            weights[...] = probabilities.astype(weights.dtype)
            products.publish()
            weighted = products.add(weighted, weights, values)
            return _Softmax(weighted, peak, total + probabilities.sum(axis=1)), pipeline.release(flow)

        last = cursor.tile + jnp.minimum(cursor.segment_end, stop) - cursor.unit
        softmax = _Softmax.empty(queries.shape, layout)
        softmax, flow = lax.fori_loop(cursor.tile, last, take_tile, (softmax, flow))
        softmax.store_out(partials.out.at[block + segment])
        softmax.store_lse(partials.lse.at[block + segment])
        return line.seek(cursor.segment_end), flow

    cursor = line.seek(line.start_of(block))
    lax.while_loop(lambda carry: carry[0].unit < stop, walk_segment, (cursor, pipeline.start(cursor)))


def merge(
    gpu: Gpu, work: Work, inputs: tuple[Spans, Ref, Results], results: Results, *, scanned: Ref
) -> None:
    """Merges a strip of one segment's parts by their log-sum-exp. It reads only parts that a block wrote."""
    spans, ends, partials = inputs
    segment = lax.axis_index("segment")
    line = _line(gpu, work, spans, ends, scanned)
    first_unit, end = line.tiles_of(lax.div(segment, work.items), lax.rem(segment, work.items))
    first = line.block_at(first_unit) + segment
    count = jnp.where(first_unit < end, line.block_at(end - 1) + segment - first + 1, 0)
    queries, columns = work.tiles.queries, merged_columns(work, partials.out.shape[-1])
    strip = lax.axis_index("strip")
    window = pl.ds(pl.multiple_of(strip * columns, columns), columns)
    layout = seams.Products(gpu, work.tiles, results.out.dtype).layout
    # Several parts are loaded at once, as many as 64 registers hold, so that their latencies overlap.
    width = 2 if gpu.interpreted else max(1, 64 * 128 // (queries * columns))

    def take_parts(group: Array, softmax: _Softmax) -> _Softmax:
        offsets = [group * width + nth for nth in range(width)]
        indices = [first + jnp.minimum(offset, count - 1) for offset in offsets]
        lses = [plgpu.load(partials.lse.at[i], layout=layout.reduce(1), optimized=False) for i in indices]
        outs = [plgpu.load(partials.out.at[i, :, window], layout=layout, optimized=False) for i in indices]
        for offset, lse, out in zip(offsets, lses, outs, strict=True):
            lse += jnp.where(offset < count, 0.0, -jnp.inf)  # Past the last part, that one was loaded again.
            weighted, peak, total = softmax.raised_to(lse)
            weight = _exp(lse - peak)
            softmax = _Softmax(weighted + out * per_row(weight, out), peak, total + weight)
        return softmax

    groups = lax.div(count + width - 1, width)
    softmax = lax.fori_loop(0, groups, take_parts, _Softmax.empty((queries, columns), layout))
    softmax.store_out(results.out.at[segment, :, window])
    pl.when(strip == 0)(lambda: softmax.store_lse(results.lse.at[segment]))


def merged_columns(work: Work, dim: int) -> int:
    """The features that one block merges. Few segments have many parts each, so they are cut into strips."""
    return math.gcd(dim, 32) if 4 * work.segments <= work.blocks else dim


def _line(gpu: Gpu, work: Work, spans: Spans, ends: Ref, scanned: Ref) -> Line:
    if ends is not None:
        return Line(work, spans, ends)

    def scan(item: Array, end: Array) -> Array:
        end += work.cost(spans, item)
        scanned[item] = end  # Every thread stores the same number, so none waits for another.
        return end

    unroll = 1 if gpu.interpreted else max(n for n in range(1, 9) if work.items % n == 0)
    lax.fori_loop(0, work.items, scan, jnp.int32(0), unroll=unroll)
    return Line(work, spans, scanned)


def _exp(x: Array) -> Array:
    return jnp.exp2(x * _LOG2_E)


def _store(target: Ref, value: Array) -> None:
    """A store to global memory straight from the accumulator's layout, whole sectors at a time."""
    if hasattr(plgpu, "store"):  # From JAX 0.12 on, a plain store must be fully coalesced.
        plgpu.store(target, value, optimized=False)
    else:
        target[...] = value
