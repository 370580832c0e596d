"""Attention over stored keys, by whichever kernel suits the shapes."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array

from jax_kv.attention.scoring import Attended, Scoring
from jax_kv.attention.visibility import Visibility
from jax_kv.backends.gpu import decode, merge, prefill, prefill_hopper, tiles
from jax_kv.backends.gpu.problem import Problem, Results, result_shapes
from jax_kv.backends.gpu.tiles import Settings
from jax_kv.backends.gpu.warp.kernel import Kernel, Machine
from jax_kv.cache import ragged
from jax_kv.cache.storage import Store


def attend(
    machine: Machine, settings: Settings, query: Array, store: Store, visibility: Visibility, scoring: Scoring
) -> Attended:
    if tiles.needs_padding(store):
        store = dataclasses.replace(store, keys=pad_features(store.keys), values=pad_features(store.values))
    problem = Problem(pad_features(query), store, visibility, scoring)
    out, lse = (run_kernels if visibility.packed_at is None else _packed_results)(machine, settings, problem)
    return Attended(out[..., : store.value_dim(query.shape[-1])], lse.swapaxes(1, 2))


def run_kernels(machine: Machine, settings: Settings, problem: Problem) -> Results:
    sizes = settings.choose(machine.gpu, problem.query, problem.store, problem.scoring.slopes is not None)
    if isinstance(sizes, tiles.DecodeTiles):
        partials, _, _ = decode.launch(machine, settings, problem, decode.SideJob())
        return merge.launch(machine, problem, partials)[0]
    return _prefilled(machine, sizes, problem)


def _prefilled(machine: Machine, sizes: tiles.PrefillTiles, problem: Problem) -> Results:
    body = prefill_hopper.prefill if sizes.specialised else prefill.prefill
    kernel = Kernel(
        "prefill",
        functools.partial(prefill.unless_idle, body, sizes),
        blocks=problem.segments * prefill.query_tiles(problem, sizes),
        warps=sizes.warps + 4 * sizes.specialised,
        shared=sizes.buffers(problem.query, problem.store),
    )
    return machine.launch(kernel, problem, None, result_shapes(problem))[1]


def _packed_results(machine: Machine, settings: Settings, problem: Problem) -> Results:
    """The decode kernel takes the rows whose queries fit one warp, and the prefill kernel the others."""
    query = problem.query
    visibility = problem.visibility
    starts = visibility.packed_at
    counts = visibility.queries
    total = query.shape[1]
    assert starts is not None
    few = tiles.few_packed_tokens(query, problem.store)
    short = counts <= few
    padded = query[0].at[starts[:, None] + jnp.arange(few, dtype=jnp.int32)].get(mode="clip")
    padded_range = visibility._replace(queries=jnp.where(short, counts, 0), packed_at=None)
    out, lse = run_kernels(machine, settings, problem._replace(query=padded, visibility=padded_range))
    rows, ranks = ragged.owners(starts, counts, total)
    ranks = ranks.clip(0, few - 1)
    decoded = Results(out[rows, ranks][None], lse[rows, :, ranks].T[None])
    if total <= few:
        return decoded

    sizes = settings.for_prefill(machine.gpu, query, problem.store, problem.scoring.slopes is not None)
    needed = jnp.where(short, 0, -(-counts * problem.group // sizes.queries))
    most = problem.packed // sizes.queries + min(len(counts), total // (few + 1))
    prefilled = _prefilled(machine, sizes, problem._replace(tiles=ragged.end_to_end(needed, most)))
    short = short[rows]
    return Results(
        jnp.where(short[:, None, None], decoded.out, prefilled.out),
        jnp.where(short, decoded.lse, prefilled.lse),
    )


def pad_features(vectors: Array) -> Array:
    """Padded to a multiple of 16 bytes, which is what one thread copies."""
    return jnp.pad(vectors, [(0, 0)] * (vectors.ndim - 1) + [(0, -vectors.shape[-1] % 8)])
