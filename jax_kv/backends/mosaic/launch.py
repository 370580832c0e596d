"""Attention over stored keys, by whichever kernel suits the shapes."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array

from jax_kv.backends.mosaic import decode, merge, prefill, prefill_hopper, tiles
from jax_kv.backends.mosaic.machine.kernel import Kernel, Machine
from jax_kv.backends.mosaic.problem import Problem, Results, result_shapes
from jax_kv.backends.mosaic.tiles import Settings
from jax_kv.backends.operands import Attended, KeyRange, Scoring, Store


def attend(
    machine: Machine, settings: Settings, query: Array, store: Store, key_range: KeyRange, scoring: Scoring
) -> Attended:
    if tiles.needs_padding(store):
        store = dataclasses.replace(store, keys=aligned(store.keys), values=aligned(store.values))
    out, lse = results(machine, settings, Problem(aligned(query), store, key_range, scoring))
    return Attended(out[..., : query.shape[-1]], lse.swapaxes(1, 2))


def results(machine: Machine, settings: Settings, problem: Problem) -> Results:
    sizes = settings.choose(machine.gpu, problem.query, problem.store)
    if isinstance(sizes, tiles.DecodeTiles):
        partials, _, _ = decode.partial_results(machine, settings, problem, decode.SideJob())
        return merge.merged(machine, problem, partials)[0]
    body = prefill_hopper.prefill if sizes.specialised else prefill.prefill
    kernel = Kernel(
        "prefill",
        functools.partial(body, sizes),
        blocks=problem.segments * -(-problem.packed // sizes.queries),
        warps=sizes.warps + 4 * sizes.specialised,
        shared=sizes.buffers(problem.query, problem.store),
    )
    return machine.launch(kernel, problem, None, result_shapes(problem))[1]


def aligned(vectors: Array) -> Array:
    """Padded to a multiple of 16 bytes, which is what one thread copies."""
    return jnp.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, -vectors.shape[-1] % 8)])
