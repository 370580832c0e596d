"""Attention over stored keys, by whichever kernel suits the shapes."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array

from jax_kv.attention.scoring import Attended, Scoring
from jax_kv.attention.visibility import Visibility
from jax_kv.backends.gpu import decode, merge, prefill, prefill_hopper, tiles
from jax_kv.backends.gpu.problem import Problem, Results, declare_results
from jax_kv.backends.gpu.tiles import Tuning
from jax_kv.backends.gpu.warp.kernel import Kernel, Machine
from jax_kv.cache import ragged
from jax_kv.cache.storage import Store


def attend(
    machine: Machine, tuning: Tuning, query: Array, store: Store, visibility: Visibility, scoring: Scoring
) -> Attended:
    if tiles.needs_padding(store):
        store = dataclasses.replace(store, keys=pad_features(store.keys), values=pad_features(store.values))
    problem = Problem(pad_features(query), store, visibility, scoring)
    run = run_kernels if visibility.packed_at is None else _run_packed
    out, lse = run(machine, tuning, problem)
    return Attended(out[..., : store.value_dim(query.shape[-1])], lse.swapaxes(1, 2))


def run_kernels(machine: Machine, tuning: Tuning, problem: Problem) -> Results:
    sizes = tuning.choose(machine.gpu, problem.query, problem.store, problem.scoring.slopes is not None)
    if isinstance(sizes, tiles.DecodeTiles):
        partials, _, _ = decode.launch(machine, tuning, problem, decode.NO_JOB)
        return merge.launch(machine, problem, partials, lengths=None)[0]
    return _launch_prefill(machine, sizes, problem)


def _launch_prefill(machine: Machine, sizes: tiles.PrefillTiles, problem: Problem) -> Results:
    body = prefill_hopper.prefill if sizes.specialised else prefill.prefill
    kernel = Kernel(
        "prefill",
        functools.partial(prefill.run_unless_idle, body, sizes),
        blocks=problem.groups * prefill.count_query_tiles(problem, sizes),
        warps=sizes.warps + 4 * sizes.specialised,
        shared=sizes.declare_buffers(problem.query, problem.store),
    )
    return machine.launch(kernel, problem, None, declare_results(problem))[1]


def _run_packed(machine: Machine, tuning: Tuning, problem: Problem) -> Results:
    """The decode kernel takes the rows whose queries fit one warp, and the prefill kernel the others."""
    query = problem.query
    visibility = problem.visibility
    starts = visibility.packed_at
    counts = visibility.query_counts
    total = query.shape[1]
    assert starts is not None
    few = tiles.count_short_tokens(query, problem.store)
    short = counts <= few
    padded = query[0].at[starts[:, None] + jnp.arange(few, dtype=jnp.int32)].get(mode="clip")
    short_visibility = visibility._replace(query_counts=jnp.where(short, counts, 0), packed_at=None)
    out, lse = run_kernels(machine, tuning, problem._replace(query=padded, visibility=short_visibility))
    rows, ranks = ragged.owners(starts, counts, total)
    ranks = ranks.clip(0, few - 1)
    decoded = Results(out[rows, ranks][None], lse[rows, :, ranks].T[None])
    if total <= few:
        return decoded

    sizes = tuning.choose_prefill(machine.gpu, query, problem.store, problem.scoring.slopes is not None)
    needed = jnp.where(short, 0, -(-counts * problem.heads_a_group // sizes.queries))
    most = problem.queries_a_group // sizes.queries + min(len(counts), total // (few + 1))
    problem = problem._replace(query_tiles=ragged.end_to_end(needed, most))
    prefilled = _launch_prefill(machine, sizes, problem)
    short = short[rows]
    return Results(
        jnp.where(short[:, None, None], decoded.out, prefilled.out),
        jnp.where(short, decoded.lse, prefilled.lse),
    )


def pad_features(vectors: Array) -> Array:
    """Pads to a multiple of 16 bytes, which is what one thread copies."""
    return jnp.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, -vectors.shape[-1] % 8)])
