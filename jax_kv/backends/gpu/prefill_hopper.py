"""Prefill for sm_90, warp-specialised like FlashAttention-3: one warpgroup copies, and the others compute.

A tile's softmax runs while the tensor cores multiply the weights of the tile before by its values. So *turn*
`n` needs the keys of tile `n` and the values of tile `n - 1`, and those share a stage.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_kv.backends.gpu.pipeline import Pipeline, Sums
from jax_kv.backends.gpu.prefill import Outputs, PrefillBlock, WarpQueries
from jax_kv.backends.gpu.reader import KEYS, VALUES
from jax_kv.backends.gpu.softmax import RunningSoftmax
from jax_kv.backends.gpu.team import Team
from jax_kv.backends.gpu.warp import wgmma

# The registers of a thread, by the number of warps that compute.
_COMPUTING_REGISTERS = {8: 232, 12: 160}
_COPYING_REGISTERS = {8: 40, 12: 32}


class _InFlight(NamedTuple):
    """What one turn leaves to the next."""

    acc: Array
    weights: Array  # Of the latest tile, still to be multiplied by its values.
    softmax: RunningSoftmax


def prefill(block: PrefillBlock, outputs: Outputs) -> None:
    warp = block.warp
    sizes = block.shape.sizes
    problem = block.reader.problem
    stages, filled, drained = block.memory
    staging = stages.queries
    values = stages.values
    assert staging is not None
    assert values is not None
    assert filled is not None
    assert drained is not None
    computing = sizes.warps
    pl.when(warp.index == 0)(filled.initialise)
    pl.when(warp.index == 1)(drained.initialise)
    warp.sync_block()

    def copy() -> None:
        plgpu.set_max_registers(_COPYING_REGISTERS[computing], action="decrease")
        copier = dataclasses.replace(warp, index=warp.index - computing, count=4)
        fetch = functools.partial(block.fetch, Pipeline(Team(copier, 4), stages, problem.store))

        @pl.loop(0, block.tiles + 1)
        def _(turn: Array) -> None:
            stage = lax.rem(turn, sizes.stages)
            pl.when(turn >= sizes.stages)(lambda: drained.wait(turn - sizes.stages))
            pl.when(turn < block.tiles)(lambda: fetch(stage, turn, [KEYS]))
            pl.when(turn > 0)(lambda: fetch(stage, turn - 1, [VALUES]))
            filled.arrive_after_copies(turn)

        warp.commit_copies()
        warp.wait_for_copies(later=0)

    def compute() -> None:
        plgpu.set_max_registers(_COMPUTING_REGISTERS[computing], action="increase")
        own = WarpQueries(block)
        grid = block.pipeline.scores_grid
        dim = values.shape.columns
        own.stage(staging)
        wgmma.fence()
        warp.sync_warpgroup()

        def receive(turn: Array | int) -> None:
            filled.wait(turn)
            wgmma.fence()

        def start_scores(turn: Array) -> Array:
            return wgmma.start_scores(staging, warp.index & -4, stages.keys, lax.rem(turn, sizes.stages))

        def start_values(turn: Array, acc: Array, weights: Array) -> Array:
            return wgmma.start_accumulating(acc, weights, values, lax.rem(turn, sizes.stages))

        def take_turn(turn: Array, carry: _InFlight) -> _InFlight:
            acc, weights, state = carry
            products = start_scores(turn)
            acc = start_values(turn, acc, weights)
            state, weights, decay = own.weigh(state, wgmma.wait(products, later=1), turn)
            receive(turn + 1)  # Its branch also keeps ptxas from moving the next wait above the softmax.
            acc = wgmma.wait(acc)
            drained.arrive(turn)
            return _InFlight(acc * grid.per_row(decay, dim), weights.astype(problem.query.dtype), state)

        receive(0)
        products = wgmma.wait(start_scores(jnp.int32(0)))
        drained.arrive(0)
        state, weights, _ = own.weigh(own.scorer.start_softmax(), products, 0)
        receive(1)
        carry = _InFlight(grid.zeros(own.count, dim), weights.astype(problem.query.dtype), state)
        acc, weights, state = lax.fori_loop(1, block.tiles, take_turn, carry)
        acc = wgmma.wait(start_values(block.tiles, acc, weights))
        warp.sync_warpgroup()  # No product reads the queries any more, so the output may take their place.
        own.finish(Sums(acc), state, outputs)

    lax.cond(warp.index < computing, compute, copy)
