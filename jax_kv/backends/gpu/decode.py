"""The first launch of decode: each warp attends over its own stretch of keys, and writes partial results.

Decode is bound by memory, so the aim is to read each live byte once and to keep many copies in flight. The
warps work alone, each with stages of its own, and so never wait for each other. The cache is only read here:
new keys come straight from the caller's arrays, and `merge.py` stores them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.backends.gpu import softmax
from jax_kv.backends.gpu.pipeline import Pipeline, Sums
from jax_kv.backends.gpu.problem import Problem, Reader, real_tokens
from jax_kv.backends.gpu.schedule import FixedSplitSchedule, Schedule, Segment, StreamKSchedule
from jax_kv.backends.gpu.softmax import Scorer, Softmax
from jax_kv.backends.gpu.tiles import DecodeTiles, Gpu, Settings
from jax_kv.backends.gpu.warp.buffers import PIECE, Stages
from jax_kv.backends.gpu.warp.kernel import Kernel, Machine
from jax_kv.backends.gpu.warp.lanes import Ref
from jax_kv.backends.gpu.warp.warp import Warp

# With fixed splits, the grid fills the card this many times over, because the warps of short rows end early.
_WAVES = 2


class Partials(NamedTuple):
    """A *part* is the result of one segment over one stretch. `schedule.py` defines stretches.

    A part's index is its segment's number plus its stretch's. From one part to the next, one number
    goes up and neither goes down, so no two parts collide.
    """

    out: Ref  # float32 [parts, packed queries, D]
    lse: Ref  # float32 [parts, packed queries]
    spans: Ref  # int32 [segments, 2]: each segment's first and last part. Other parts are unwritten.


class SideJob(NamedTuple):
    """Work that needs no launch of its own. It is done while the first keys are on their way.

    Every warp calls `body(warp, turn, turns, inputs, updated, outputs)`. `turn` numbers the `turns` warps.
    The warp of turn 0 has no keys.
    """

    body: Callable[..., None] = lambda *_: None
    inputs: Any = None
    updated: Any = None
    outputs: Any = None


class _LaunchShape(NamedTuple):
    tiles: DecodeTiles
    blocks: int
    # Of one segment. Neighbouring warps take them over the same stretch, so that they share loads in L2.
    query_tiles: int
    splits: int | None  # The stretches of each segment, or None for Stream-K.

    @property
    def stretches(self) -> int:
        """One warp is kept spare for the `SideJob`."""
        return (4 * self.blocks - 1) // self.query_tiles


def _launch_shape(gpu: Gpu, settings: Settings, problem: Problem) -> _LaunchShape:
    sizes = settings.for_decode(gpu, problem.query, problem.store)
    query_tiles = -(-problem.packed // sizes.queries)
    at_once = gpu.multiprocessors * sizes.resident
    if not settings.fixed_splits:
        return _LaunchShape(sizes, max(at_once, query_tiles // 4 + 1), query_tiles, None)
    unsplit = problem.segments * query_tiles
    longest = -(-problem.store.slots_a_row // sizes.keys)
    splits = min(-(-_WAVES * 4 * at_once // unsplit), -(-longest // sizes.smallest_share))
    return _LaunchShape(sizes, unsplit * splits // 4 + 1, query_tiles, splits)


def launch(machine: Machine, settings: Settings, problem: Problem, job: SideJob) -> tuple[Partials, Any, Any]:
    """The partial results, then the job's `updated` arrays and its `outputs`."""
    shape = _launch_shape(machine.gpu, settings, problem)
    parts = (shape.stretches + problem.segments, problem.packed)
    partials = Partials(
        jax.ShapeDtypeStruct((*parts, problem.out_dim), jnp.float32),
        jax.ShapeDtypeStruct(parts, jnp.float32),
        jax.ShapeDtypeStruct((problem.segments, 2), jnp.int32),
    )
    shared = shape.tiles.buffers(problem.query, problem.store)
    kernel = Kernel(
        "decode",
        functools.partial(_decode, shape, job.body),
        shape.blocks,
        shared=shared,
        launches_dependents=True,
    )
    updated, (partials, written) = machine.launch(
        kernel, (problem, job.inputs), job.updated, (partials, job.outputs)
    )
    return partials, updated, written


def _decode(
    shape: _LaunchShape,
    job: Callable[..., None],
    warp: Warp,
    inputs: Any,
    updated: Any,
    outputs: Any,
    stages: Stages,
) -> None:
    problem, job_inputs = inputs
    partials, job_outputs = outputs
    sizes = shape.tiles
    reader = Reader(warp, problem)
    pipeline = Pipeline(warp, stages)
    grid = pipeline.scores_grid
    features = pipeline.features_grid
    dim = stages.keys.shape.columns
    schedule: Schedule
    if shape.splits is None:  # Blocks vary fastest, so that a little work is still spread over the card.
        worker = warp.index * shape.blocks + warp.block
        schedule = StreamKSchedule(warp, reader, sizes, shape.stretches)
    else:  # A block's warps have stretches of one length, so that none waits for the others to end.
        worker = 4 * warp.block + warp.index
        schedule = FixedSplitSchedule(reader, sizes, shape.splits)
    stretch = lax.div(worker, shape.query_tiles)
    query_tile = lax.rem(worker, shape.query_tiles)
    first, start, stop = schedule.stretch(stretch)
    workers = 4 * shape.blocks

    def stage_of(unit: Array) -> Array:
        return warp.index * sizes.stages + lax.rem(unit, sizes.stages)

    def holds_new_keys(segment: Segment, unit: Array) -> Array:
        return (unit == segment.end - 1) & (reader.new is not None)

    def fetch(unit: Array, segment: Segment) -> Segment:
        """Starts the copies for a unit, if it is this warp's, and returns the next unit's segment."""
        row = segment.row
        copy = functools.partial(pipeline.fetch, stage_of(unit))

        @pl.when((unit < stop) & ~holds_new_keys(segment, unit))
        def _() -> None:
            for piece in range(sizes.keys // PIECE):
                position = schedule.position(segment, unit) + piece * PIECE
                copy(piece, reader.stored, (row.number, segment.head), position, (segment.low, segment.high))

        if (new := reader.new) is not None:

            @pl.when((unit < stop) & holds_new_keys(segment, unit))
            def _() -> None:
                slots = functools.partial(real_tokens, row.marks, tokens=new.store.slots)
                for piece in range(sizes.keys // PIECE):
                    live = 0, row.visibility.end[0] - row.stored
                    copy(piece, new, (row.number, segment.head), jnp.int32(piece * PIECE), live, slots=slots)

        warp.commit_copies()
        return lax.cond(unit + 1 < segment.end, lambda: segment, lambda: schedule.after(segment))

    def walk_segment(carry: tuple[Segment, Segment]) -> tuple[Segment, Segment]:
        """Attends over this warp's units of `segment`. `ahead` is the segment that is being prefetched."""
        segment, ahead = carry
        packed = grid.range(sizes.queries) + query_tile * sizes.queries
        queries = reader.queries(grid, segment.row, segment.head, packed)
        scorer = Scorer(reader, grid, segment.row, queries)
        query = scorer.signed(features.load(problem.query, queries.vector, queries.real, dim))
        offset_scores = scorer.offset_scores(reader, features, segment.head)

        def take_unit(unit: Array, carry: tuple[Sums, Softmax, Segment]) -> tuple[Sums, Softmax, Segment]:
            sums, state, ahead = carry
            stage = stage_of(unit)
            is_new = holds_new_keys(segment, unit)
            stored = segment.row.stored
            first = jnp.where(is_new, stored, schedule.position(segment, unit))
            warp.wait_for_copies(later=sizes.stages - 1)
            warp.sync()
            logits = scorer.logits(pipeline.scores(stage, query, offset_scores), first)
            logits = scorer.masked(logits, first, stop=jnp.where(is_new, stored + PIECE, stored))
            state, weights, decay = scorer.weigh(state, logits)
            sums = pipeline.accumulate(stage, sums, decay, weights, query.dtype)
            warp.sync()
            return sums, state, fetch(unit + sizes.stages, ahead)

        units = jnp.maximum(segment.origin, start), jnp.minimum(segment.end, stop)
        sums = pipeline.empty_sums(sizes.queries, query.dtype, problem.store.values_have_offsets)
        sums, state, ahead = lax.fori_loop(*units, take_unit, (sums, scorer.empty(), ahead))

        part = stretch + segment.number
        index = part * problem.packed + packed
        out = pipeline.output(
            sums, softmax.normaliser(state.row_sum), reader.stored, (segment.row.number, segment.head)
        )
        features.store(partials.out, index, queries.exist, out)
        grid.scatter(partials.lse, index, softmax.log_sum_exp(scorer.finished(state)), queries.exist)
        for side, holds in enumerate((segment.origin >= start, segment.end <= stop)):
            warp.lanes.scatter(partials.spans, 2 * segment.number + side, part, holds & (query_tile == 0))
        return schedule.after(segment), ahead

    ahead = lax.fori_loop(start, start + sizes.stages, fetch, first)
    job(warp, workers - 1 - worker, workers, job_inputs, updated, job_outputs)
    lax.while_loop(lambda carry: jnp.maximum(carry[0].origin, start) < stop, walk_segment, (first, ahead))
