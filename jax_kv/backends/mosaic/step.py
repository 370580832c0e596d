"""A whole step of `attend` on the GPU: the lengths, flags and pages, the append, and the attention.

Up to 16 tokens take two launches: `decode`, which also admits the rows, and `merge`, which also appends. A
quantised cache has `encode` before them, and a paged one has `paging` between them. More tokens are admitted,
then written by XLA, then attended to. So are few, if a device stores other rows than it has queries for.
"""

import functools

import jax.numpy as jnp
from jax import Array

from jax_kv.backends.calls import Call
from jax_kv.backends.mosaic import admission, decode, encode, launch, merge, paging, tiles
from jax_kv.backends.mosaic.admission import Admitted
from jax_kv.backends.mosaic.machine.kernel import Kernel, Machine
from jax_kv.backends.mosaic.problem import Problem
from jax_kv.backends.mosaic.tiles import Settings
from jax_kv.backends.operands import Attended, Store
from jax_kv.cache import append
from jax_kv.cache.formats import Encoded
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import CacheMetadata, State


def step(
    machine: Machine, settings: Settings, spec: Spec, state: State, layer: Array, call: Call
) -> tuple[Attended, State]:
    few = call.query.shape[1] <= tiles.NEW_TOKENS and call.rows is None
    (out, lse), state = (_decode_step if few else _long_step)(machine, settings, spec, state, layer, call)
    return Attended(out[..., : spec.head_dim], lse.swapaxes(1, 2)), state


def _decode_step(
    machine: Machine, settings: Settings, spec: Spec, state: State, layer: Array, call: Call
) -> tuple[Attended, State]:
    query, key, value = map(launch.aligned, call[:3])
    new = (
        Store.of(spec, encode.encoded(machine, spec, key, value), layer)
        if spec.quantize
        else Store(key, value)
    )
    mask = (
        call.chunk.mask
        if call.chunk.mask is None or call.chunk.mask.dtype.itemsize <= 4
        else call.chunk.mask.astype(jnp.float32)
    )

    def problem(state: State, lengths: Array, counts: Array | None) -> Problem:
        store = Store.of(spec, state.storage, layer, state.metadata.table)
        key_range = call.key_range(lengths, counts)
        return Problem(query, store, key_range, call.scoring, new, mask, sinks=call.sinks)

    before = problem(state, state.metadata.lengths, None)
    job = _admission(spec, state.metadata, layer, call, mask)
    partials, updated, admitted = decode.partial_results(machine, settings, before, job)
    state = _carried_out(machine, state, updated, admitted)
    after = problem(state, admitted.lengths, admitted.counts)
    results, store, lengths = merge.merged(machine, after, partials, state.metadata.lengths)
    return results, State(Encoded(store.keys, store.scales), state.metadata._replace(lengths=lengths))


def _long_step(
    machine: Machine, settings: Settings, spec: Spec, state: State, layer: Array, call: Call
) -> tuple[Attended, State]:
    job, ranks = _admission(spec, state.metadata, layer, call, mask=None), None
    inputs, updated = job.inputs._replace(lengths=None), job.updated._replace(lengths=state.metadata.lengths)
    if call.chunk.mask is not None:
        ranks = call.own_chunk.ranks
        inputs = inputs._replace(counts=call.chunk.counts, valid=call.valid)
    kernel = Kernel("admit", lambda warp, *refs: job.body(warp, warp.index, 4, *refs[:3]), blocks=1)
    updated, admitted = machine.launch(kernel, inputs, updated, job.outputs)
    stored, metadata = _carried_out(machine, state, updated, admitted)
    metadata = metadata._replace(lengths=updated.lengths)

    new = append.encoded(spec, call.chunk, call.key, call.value)
    stored = append.write_tokens(
        spec,
        stored,
        layer.clip(0, spec.layers - 1),
        metadata.table,
        admitted.lengths,
        admitted.counts,
        call.chunk,
        new,
    )
    ends = metadata.lengths if call.rows is None else call.own(admitted.lengths + admitted.counts)
    store = Store.of(spec, stored, layer, call.own(metadata.table))
    key_range = call.key_range(ends, call.own(admitted.counts))
    problem = Problem(
        launch.aligned(call.query), store, key_range, call.scoring, ranks=ranks, sinks=call.sinks
    )
    return launch.results(machine, settings, problem), State(stored, metadata)


def _admission(
    spec: Spec, metadata: CacheMetadata, layer: Array, call: Call, mask: Array | None
) -> decode.SideJob:
    batch, tokens, _, _ = call.key.shape
    inputs = admission.Inputs(metadata.lengths, layer, call.window, call.scoring.softcap, mask)
    updated = admission.Updated(metadata.overflowed, metadata.oldest)
    if (pool := metadata.pool) is not None:
        inputs = inputs._replace(table=pool.table, free=pool.free)
        updated = updated._replace(references=pool.references, free_count=pool.free_count)
    body = functools.partial(admission.admit, spec, tokens)
    return decode.SideJob(body, inputs, updated, admission.admitted_shapes(spec, batch, tokens))


def _carried_out(machine: Machine, state: State, updated: admission.Updated, admitted: Admitted) -> State:
    """The state with all that the admission decided, but for the lengths."""
    stored, pool = state.storage, state.metadata.pool
    if pool is not None and admitted.grants is not None:
        table, stored = paging.enter_pages(machine, admitted.grants, pool.table, stored)
        pool = pool._replace(table=table, references=updated.references, free_count=updated.free_count)
    return State(stored, CacheMetadata(state.metadata.lengths, updated.overflowed, updated.oldest, pool))
