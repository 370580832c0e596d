"""Attention over stored keys, by whichever kernel suits the shapes."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jax_kv.attention.scoring import Attended, Scoring
from jax_kv.attention.visibility import Visibility
from jax_kv.backends.gpu import decode, merge, plan, prefill, prefill_hopper, tiles
from jax_kv.backends.gpu.problem import Partials, Problem, Results, declare_partials, declare_results
from jax_kv.backends.gpu.reader import Reader
from jax_kv.backends.gpu.tiles import Tuning
from jax_kv.backends.gpu.warp.kernel import Kernel, Machine
from jax_kv.backends.gpu.warp.warp import Warp
from jax_kv.cache import ragged
from jax_kv.cache.storage import Store


def attend(
    machine: Machine, tuning: Tuning, query: Array, store: Store, visibility: Visibility, scoring: Scoring
) -> Attended:
    if tiles.needs_padding(store):
        store = dataclasses.replace(store, keys=pad_features(store.keys), values=pad_features(store.values))
    owners = None
    if visibility.packed_at is not None:
        owners = ragged.owners(visibility.packed_at, visibility.query_counts, query.shape[1])
    out, lse = run_kernels(
        machine, tuning, Problem(pad_features(query), store, visibility, scoring, owners=owners)
    )
    return Attended(out[..., : store.value_dim(query.shape[-1])], lse.swapaxes(1, 2))


def run_kernels(machine: Machine, tuning: Tuning, problem: Problem) -> Results:
    """Decode takes rows of few tokens, and prefill the others. Packed rows may be of both kinds."""
    if problem.query.shape[1] <= (problem.tokens if problem.is_packed else tiles.NEW_TOKENS):
        partials, _, _ = decode.launch(machine, tuning, problem, decode.NO_JOB)
        return merge.launch(machine, problem, partials, lengths=None)[0]

    shape = plan.choose_shape(machine.gpu, tuning, problem)
    decoded = None
    tasks = None
    fresh = None
    if problem.is_packed:
        job = plan.make_job(shape, problem)
        decoded, _, tasks = decode.launch(machine, tuning, problem, job, spare=shape.partial_queries)
    elif shape.split_tasks:
        fresh = declare_partials(problem, shape.partial_queries)
    sizes = shape.sizes
    kernel = Kernel(
        "prefill",
        functools.partial(_prefill, shape),
        blocks=shape.lines * shape.tasks,
        warps=sizes.warps + 4 * sizes.specialised,
        shared=sizes.declare_buffers(problem.query, problem.store),
    )
    outputs = prefill.Outputs(declare_results(problem), fresh)
    decoded, outputs = machine.launch(kernel, (problem, tasks), decoded, outputs)
    unmerged = decoded or outputs.partials
    return (
        outputs.results if unmerged is None else merge.complete(machine, problem, unmerged, outputs.results)
    )


def _prefill(
    shape: plan.PrefillShape,
    warp: Warp,
    inputs: tuple[Problem, plan.Plan | None],
    decoded: Partials | None,
    outputs: prefill.Outputs,
    memory: prefill.Memory,
) -> None:
    problem, tasks = inputs
    outputs = outputs._replace(partials=decoded or outputs.partials)
    reader = Reader(warp, problem)
    task = plan.find_task(shape, warp, reader, tasks)

    @pl.when(task.exists)
    def _() -> None:
        block = prefill.PrefillBlock(shape, warp, reader, task, memory)
        if outputs.partials is not None:
            block.record_span(outputs.partials)
        body = prefill_hopper.prefill if shape.sizes.specialised else prefill.prefill
        body(block, outputs)


def pad_features(vectors: Array) -> Array:
    """Pads to a multiple of 16 bytes, which is what one thread copies."""
    return jnp.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, -vectors.shape[-1] % 8)])
