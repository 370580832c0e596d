"""Prefill for sm_90, warp-specialised like FlashAttention-3: one warpgroup copies, and the others compute.

A tile's softmax runs while the tensor cores multiply the weights of the tile before by its values. So *step*
`n` needs the keys of tile `n` and the values of tile `n - 1`, and those share a stage.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_kv.backends.gpu.pipeline import Pipeline, Sums
from jax_kv.backends.gpu.prefill import Block, OwnQueries
from jax_kv.backends.gpu.problem import Problem, Results
from jax_kv.backends.gpu.softmax import Softmax
from jax_kv.backends.gpu.tiles import PrefillTiles
from jax_kv.backends.gpu.vectors import KEYS, VALUES
from jax_kv.backends.gpu.warp import wgmma
from jax_kv.backends.gpu.warp.buffers import PIECE
from jax_kv.backends.gpu.warp.warp import Warp

# For each number of computing warps: the registers of a thread that computes, and of one that copies.
_REGISTERS = {8: (232, 40), 12: (160, 32)}


def prefill(
    sizes: PrefillTiles, warp: Warp, problem: Problem, _: None, results: Results, shared: Any
) -> None:
    staging, stages, filled, drained = shared
    block = Block(warp, problem, sizes, Pipeline(warp, stages))
    computing = sizes.warps
    pl.when(warp.index == 0)(filled.initialise)
    pl.when(warp.index == 1)(drained.initialise)
    warp.sync_block()

    def copy() -> None:
        plgpu.set_max_registers(_REGISTERS[computing][1], action="decrease")
        copier = dataclasses.replace(warp, index=warp.index - computing, count=4)

        def fetch(stage: Array, tile: Array, plane: int) -> None:
            copier.share(sizes.keys // PIECE, lambda piece: block.fetch(stage, tile, piece, [plane]))

        @pl.loop(0, block.tiles + 1)
        def _(step: Array) -> None:
            stage = lax.rem(step, sizes.stages)
            pl.when(step >= sizes.stages)(lambda: drained.wait(step - sizes.stages))
            pl.when(step < block.tiles)(lambda: fetch(stage, step, KEYS))
            pl.when(step > 0)(lambda: fetch(stage, step - 1, VALUES))
            filled.arrive_after_copies(step)

        warp.commit_copies()
        warp.wait_for_copies(later=0)

    def compute() -> None:
        plgpu.set_max_registers(_REGISTERS[computing][0], action="increase")
        own = OwnQueries(warp, block, staging)
        grid = block.pipeline.scores_grid
        dim = stages.values.shape.columns
        own.stage()
        wgmma.fence()
        warp.sync_warpgroup()

        def receive(step: Array | int) -> None:
            filled.wait(step)
            wgmma.fence()

        def start_scores(step: Array) -> Array:
            return wgmma.start_scores(staging, warp.index & -4, stages.keys, lax.rem(step, sizes.stages))

        def start_values(step: Array, acc: Array, weights: Array) -> Array:
            return wgmma.start_accumulating(acc, weights, stages.values, lax.rem(step, sizes.stages))

        def take_step(step: Array, carry: tuple[Array, Array, Softmax]) -> tuple[Array, Array, Softmax]:
            acc, weights, state = carry
            products = start_scores(step)
            acc = start_values(step, acc, weights)
            state, weights, decay = own.weigh(state, wgmma.wait(products, later=1), step)
            receive(step + 1)  # Its branch also keeps ptxas from moving the next wait above the softmax.
            acc = wgmma.wait(acc)
            drained.arrive(step)
            return acc * grid.per_row(decay, dim), weights.astype(problem.query.dtype), state

        receive(0)
        products = wgmma.wait(start_scores(jnp.int32(0)))
        drained.arrive(0)
        state, weights, _ = own.weigh(own.scorer.empty(), products, 0)
        receive(1)
        carry = grid.zeros(own.count, dim), weights.astype(problem.query.dtype), state
        acc, weights, state = lax.fori_loop(1, block.tiles, take_step, carry)
        acc = wgmma.wait(start_values(block.tiles, acc, weights))
        warp.sync_warpgroup()  # No product reads the queries any more, so the output may take their place.
        own.finish(Sums(acc), state, results)

    lax.cond(warp.index < computing, compute, copy)
