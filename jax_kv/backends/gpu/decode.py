"""The first launch of decode: each team attends over its own split of keys, and writes partial results.

Decode is bound by memory, so the aim is to read each live byte once and to keep many copies in flight. If a
group's queries fit one warp's registers, the warps work alone, each with stages of its own, and so never wait
for each other. Otherwise a block's warps are one team. The cache is only read here: new keys come straight
from the caller's arrays, and `merge.py` stores them.
"""

import functools
from collections.abc import Callable
from typing import Generic, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.backends.gpu import rotary, softmax
from jax_kv.backends.gpu.pipeline import Pipeline, Sums
from jax_kv.backends.gpu.problem import Partials, Problem, declare_partials, find_real_token
from jax_kv.backends.gpu.reader import PLANES, VALUES, Reader
from jax_kv.backends.gpu.schedule import FixedSplitSchedule, Group, Schedule, StreamKSchedule
from jax_kv.backends.gpu.softmax import RunningSoftmax, Scorer
from jax_kv.backends.gpu.support import Gpu
from jax_kv.backends.gpu.team import Team
from jax_kv.backends.gpu.tiles import DecodeTiles, Tuning
from jax_kv.backends.gpu.warp.kernel import (
    PIECE,
    Inputs,
    Kernel,
    Machine,
    Outputs,
    Stages,
    Updated,
)
from jax_kv.backends.gpu.warp.shared import Matrices, Scales
from jax_kv.backends.gpu.warp.warp import Warp

# With fixed splits, the grid fills the card this many times over, because the warps of short rows end early.
_WAVES = 2


class SideJob(NamedTuple, Generic[Inputs, Updated, Outputs]):
    """Work that needs no launch of its own. It is done while the first keys are on their way.

    Every warp calls `body(warp, worker, workers, inputs, updated, outputs)`, with its own number as `worker`.
    Worker 0 has no keys.
    """

    body: Callable[[Warp, Array, int, Inputs, Updated, Outputs], None]
    inputs: Inputs
    updated: Updated
    outputs: Outputs

    def run_alone(self, warp: Warp, inputs: Inputs, updated: Updated, outputs: Outputs, _: None) -> None:
        """The body of a kernel of one block that does nothing else."""
        self.body(warp, warp.index, 4, inputs, updated, outputs)


NO_JOB: SideJob[None, None, None] = SideJob(lambda *_: None, None, None, None)


class _DecodeShape(NamedTuple):
    sizes: DecodeTiles
    blocks: int
    # Of one group. Neighbouring teams take them over the same split, so that they share loads in L2.
    query_tiles: int
    splits_a_group: int | None  # None for Stream-K.

    @property
    def teams(self) -> int:
        return self.blocks * self.sizes.teams

    @property
    def splits(self) -> int:
        """One team is kept spare for the `SideJob`."""
        return (self.teams - 1) // self.query_tiles


class _Progress(NamedTuple):
    """What a warp carries from one tile of a group to the next."""

    sums: Sums
    softmax: RunningSoftmax
    ahead: Group  # The group of the next tile to be fetched.


def _choose_shape(gpu: Gpu, tuning: Tuning, problem: Problem) -> _DecodeShape:
    sizes = tuning.choose_decode(gpu, problem.query, problem.store, problem.tokens)
    query_tiles = -(-problem.queries_a_group // (sizes.queries * sizes.query_parts))
    at_once = gpu.multiprocessors * sizes.resident
    if not tuning.fixed_splits:
        return _DecodeShape(sizes, max(at_once, query_tiles // sizes.teams + 1), query_tiles, None)
    unsplit = problem.groups * query_tiles
    longest = -(-problem.store.slots_a_row // sizes.keys)
    splits = min(-(-_WAVES * sizes.teams * at_once // unsplit), -(-longest // sizes.smallest_share))
    return _DecodeShape(sizes, unsplit * splits // sizes.teams + 1, query_tiles, splits)


def launch(
    machine: Machine, tuning: Tuning, problem: Problem, job: SideJob[Inputs, Updated, Outputs], spare: int = 0
) -> tuple[Partials, Updated, Outputs]:
    """The partial results, then the job's `updated` arrays and its `outputs`.

    The partials end with room for `spare` more queries, which a later launch may fill.
    """
    shape = _choose_shape(machine.gpu, tuning, problem)
    partials = declare_partials(problem, (shape.splits + problem.groups) * problem.queries_a_group + spare)
    body = functools.partial(_decode, shape, job.body)
    shared = shape.sizes.declare_buffers(problem.query, problem.store)
    kernel = Kernel("decode", body, shape.blocks, shape.sizes.warps, shared, launches_dependents=True)
    inputs = problem, job.inputs
    outputs = partials, job.outputs
    updated, outputs = machine.launch(kernel, inputs, job.updated, outputs)
    partials, job_outputs = outputs
    return partials, updated, job_outputs


def _decode(
    shape: _DecodeShape,
    job: Callable[[Warp, Array, int, Inputs, Updated, Outputs], None],
    warp: Warp,
    inputs: tuple[Problem, Inputs],
    updated: Updated,
    outputs: tuple[Partials, Outputs],
    stages: Stages[Matrices, Scales],
) -> None:
    problem, job_inputs = inputs
    partials, job_outputs = outputs
    sizes = shape.sizes
    reader = Reader(warp, problem, short_rows_only=True)
    team = Team(warp, sizes.team_size, sizes.feature_parts)
    pipeline = Pipeline(team, stages, problem.store)
    grid = pipeline.scores_grid
    features = pipeline.features_grid
    team_in_block = warp.index if team.size == 1 else 0
    schedule: Schedule
    if shape.splits_a_group is None:
        # Blocks vary fastest, so that a little work is still spread over the card.
        number = team_in_block * shape.blocks + warp.block
        schedule = StreamKSchedule(warp, reader, sizes, shape.splits)
    else:
        # A block's warps have splits of one length, so that none waits for the others to end.
        number = sizes.teams * warp.block + team_in_block
        schedule = FixedSplitSchedule(reader, sizes, shape.splits_a_group)
    split = lax.div(number, shape.query_tiles)
    query_tile = lax.rem(number, shape.query_tiles)
    first_query = (query_tile * sizes.query_parts + team.query_part) * sizes.queries
    first, start, stop = schedule.find_split(split)

    def stage_of(tile: Array) -> Array:
        return team_in_block * sizes.stages + lax.rem(tile, sizes.stages)

    def holds_new_keys(group: Group, tile: Array) -> Array:
        return (tile == group.stop - 1) & (reader.new is not None)

    def fetch(tile: Array, group: Group) -> Group:
        """Starts the copies for a tile, if it is this team's, and returns the next tile's group."""
        row = group.row
        copy = functools.partial(pipeline.fetch, stage_of(tile))

        @pl.when((tile < stop) & ~holds_new_keys(group, tile))
        def _() -> None:
            position = schedule.position_of(group, tile)
            copy(reader.stored, row.number, group.head, position, (group.low, group.high))

        new = reader.new
        if new is not None:

            @pl.when((tile < stop) & holds_new_keys(group, tile))
            def _() -> None:
                slots = functools.partial(find_real_token, row.marks, tokens=new.store.slots)
                live = 0, row.visibility.end[0] - row.stored
                planes = PLANES if reader.key_rotation is None else [VALUES]
                copy(new, row.number, group.head, jnp.int32(0), live, planes, slots)

        warp.commit_copies()
        return lax.cond(tile + 1 < group.stop, lambda: group, lambda: schedule.find_next(group))

    def attend_group(carry: tuple[Group, Group]) -> tuple[Group, Group]:
        """Attends over this team's tiles of `group`. `ahead` is the group that is being prefetched."""
        group, ahead = carry
        nth = grid.range(sizes.queries) + grid.hide(first_query)
        queries = reader.locate_queries(grid, group.row, group.head, nth)
        scorer = Scorer(reader, grid, group.row, queries)
        query = pipeline.hold_queries(
            lambda part: scorer.apply_sign(reader.load_queries(part, queries, pipeline.key_width))
        )
        offset_scores = scorer.score_offset(reader, pipeline.all_features_grid, group.head)

        def attend_tile(tile: Array, carry: _Progress) -> _Progress:
            sums, state, ahead = carry
            stage = stage_of(tile)
            is_new = holds_new_keys(group, tile)
            stored = group.row.stored
            first = jnp.where(is_new, stored, schedule.position_of(group, tile))
            if reader.key_rotation is not None:
                pl.when(is_new)(
                    functools.partial(_stage_rotated_keys, team, reader, group, stages.keys, stage)
                )
            warp.wait_for_copies(later=sizes.stages - 1)
            team.sync()
            logits = scorer.to_logits(pipeline.score(stage, query, offset_scores), first)
            logits = scorer.mask(logits, first, stop=jnp.where(is_new, stored + PIECE, stored))
            state, weights, decay = scorer.weigh(state, logits)
            sums = pipeline.accumulate(stage, sums, decay, weights, problem.query.dtype)
            team.sync()
            return _Progress(sums, state, fetch(tile + sizes.stages, ahead))

        own_start = jnp.maximum(group.start, start)
        own_stop = jnp.minimum(group.stop, stop)
        sums = pipeline.start_sums(sizes.queries, problem.query.dtype, problem.store.values_have_offsets)
        progress = _Progress(sums, scorer.start_softmax(), ahead)
        sums, state, ahead = lax.fori_loop(own_start, own_stop, attend_tile, progress)

        # From one partial to the next, one of these numbers goes up and neither goes down, so no two collide.
        partial = (split + group.number) * problem.queries_a_group
        normaliser = softmax.to_normaliser(state.row_sum)
        out = pipeline.to_output(sums, normaliser, reader.stored, group.row.number, group.head)
        nth = grid.range(sizes.queries) + grid.hide(first_query)  # Not held in registers through the loop.
        exist = reader.locate_queries(grid, group.row, group.head, nth).exist
        softmax.store_partial(features, partials, partial + nth, exist, scorer.apply_scale(state), out)
        leads = query_tile + team.member == 0
        for side, holds in enumerate((group.start >= start, group.stop <= stop)):
            warp.lanes.scatter(partials.spans, 2 * group.number + side, partial, holds & leads)
        return schedule.find_next(group), ahead

    ahead = lax.fori_loop(start, start + sizes.stages, fetch, first)
    worker = (shape.teams - 1 - number) * team.size + team.member
    job(warp, worker, shape.teams * team.size, job_inputs, updated, job_outputs)
    lax.while_loop(lambda carry: jnp.maximum(carry[0].start, start) < stop, attend_group, (first, ahead))


def _stage_rotated_keys(team: Team, reader: Reader, group: Group, keys: Matrices, stage: Array) -> None:
    """Puts the group's new keys in a stage by way of registers. The mask hides the stage's other rows."""
    new = reader.new
    assert new is not None
    row = group.row
    grid = team.warp.grid(*keys.shape.lanes)
    count = row.visibility.end[0] - row.stored

    def stage_rows(task: Array | int) -> None:
        nth = grid.range(grid.down) + task * grid.down
        source = new.locate_key(
            grid, row.number, group.head, find_real_token(row.marks, nth, new.store.slots)
        )
        rotated = rotary.load(
            grid, new.store.keys, source, nth < count, keys.shape.columns, reader.key_rotation
        )
        keys.store(stage, rotated, grid, task * grid.down)

    tasks = -(-new.store.slots // grid.down)
    if team.size == 1:  # Unrolled, as by `Team.share`, the loads would be held in registers all at once.
        pl.loop(0, tasks)(stage_rows)
    else:
        team.share(tasks, stage_rows)
