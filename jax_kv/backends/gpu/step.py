"""A whole step of `attend` on the GPU: the lengths, flags and pages, the append, and the attention.

Up to 16 tokens take two launches: `decode`, which also admits the rows, and `merge`, which also appends. A
quantised cache has `encode` before them, and a paged one has `paging` between them.

Other calls take an `admit` launch, `encode` if the cache is quantised, a write by XLA, and attention. Those
are the calls with more tokens or with packed rows, and the calls in which a device stores more rows than it
has queries for. A call that only reads is admitted by XLA.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.calls import Call
from jax_kv.backends.gpu import admission, decode, encode, launch, merge, paging, tiles
from jax_kv.backends.gpu.admission import Admitted
from jax_kv.backends.gpu.problem import Problem, Results
from jax_kv.backends.gpu.tiles import Settings
from jax_kv.backends.gpu.warp.kernel import Kernel, Machine
from jax_kv.backends.operands import Attended, Store
from jax_kv.cache import append, entries, last_step
from jax_kv.cache.formats import Encoded
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import CacheMetadata, State


def fuses(call: Call) -> bool:
    """Whether the decode kernels can admit and append this call's tokens themselves."""
    few = call.chunk.tokens <= tiles.NEW_TOKENS and call.chunk.packing is None
    return few and call.key is not None and call.rows is None


def step(
    machine: Machine, settings: Settings, spec: Spec, state: State, layer: Array, call: Call
) -> tuple[Attended, State]:
    if fuses(call):
        results, state = _decode_step(machine, settings, spec, state, layer, call)
        attended = _attended(spec, call, results)
        # XLA must not read the new state before the last launch. See `Kernel.launches_dependents`.
        out, state = lax.optimization_barrier((attended.out, state))
        return attended._replace(out=out), state
    if call.key is None:
        state, counts = call.admitted_queries(spec, state, layer)
        ends = state.metadata.of_layer(layer).lengths
    else:
        state, (before, counts, _) = _appended(machine, spec, state, layer, call)
        ends = before + counts
    # The kernels can find a layer's lengths and offsets, which saves launches, but only for all the rows.
    ends = state.metadata.lengths if call.rows is None else call.own(ends)
    offsets = state.key_offsets if call.rows is None else call.own_offsets(state.key_offsets, layer)
    store = Store.of(spec, state.storage, layer, call.own(state.metadata.table), offsets)
    chunk = call.own_chunk
    key_range = call.key_range(ends, call.own(counts))
    if chunk.packing is not None:
        attended = launch.attend(machine, settings, call.query, store, key_range, call.scoring)
        return call.finished(attended, key_range.queries > 0), state
    ranks = None if chunk.mask is None else chunk.ranks
    problem = Problem(
        launch.aligned(call.query), store, key_range, call.scoring, ranks=ranks, sinks=call.sinks
    )
    return _attended(spec, call, launch.results(machine, settings, problem)), state


def _attended(spec: Spec, call: Call, results: Results) -> Attended:
    """The kernels finish the output. They leave the log-sum-exp to XLA, since few callers want it."""
    attended = Attended(results.out[..., : spec.value_dim], results.lse.swapaxes(1, 2))
    lse = jnp.where(call.own_chunk.real[..., None], attended.with_sinks(call.sinks).lse, -jnp.inf)
    return attended._replace(lse=lse)


def _decode_step(
    machine: Machine, settings: Settings, spec: Spec, state: State, layer: Array, call: Call
) -> tuple[Results, State]:
    query = launch.aligned(call.query)
    mask = call.chunk.mask
    mask = mask if mask is None or mask.dtype.itemsize <= 4 else mask.astype(jnp.float32)
    new, state = _new_tokens(machine, spec, state, layer, call, mask)

    def problem(state: State, lengths: Array, counts: Array | None) -> Problem:
        store = Store.of(spec, state.storage, layer, state.metadata.table, state.key_offsets)
        key_range = call.key_range(lengths, counts)
        return Problem(query, store, key_range, call.scoring, new, mask, sinks=call.sinks)

    before = problem(state, state.metadata.lengths, None)
    job = _admission(spec, state.metadata, layer, call, mask)
    partials, updated, admitted = decode.partial_results(machine, settings, before, job)
    state = _with_admission(machine, state, updated, admitted)
    after = problem(state, admitted.lengths, admitted.counts)
    results, store, lengths = merge.merged(machine, after, partials, state.metadata.lengths)
    metadata = state.metadata._replace(lengths=lengths)
    return results, State(Encoded(store.keys, store.scales), metadata, state.key_offsets)


def _new_tokens(
    machine: Machine, spec: Spec, state: State, layer: Array, call: Call, mask: Array | None
) -> tuple[Store, State]:
    """The keys and values in the cache's format, padding included, and the state with new key offsets."""
    assert call.key is not None
    if spec.joined and not spec.quantize:
        new = entries.pack(spec, call.key, call.value)
        return Store.of(spec, jax.tree.map(lambda array: jnp.moveaxis(array, 1, 3), new), layer), state
    key, value = jax.tree.map(launch.aligned, (call.key, call.value))
    if state.key_offsets is None:
        return Store(key, value), state
    tokens = encode.NewTokens(key, value, state.metadata.lengths, layer, mask)
    new, offsets = encode.encoded(machine, spec, tokens, state.key_offsets, before_decode=True)
    return Store.of(spec, new, layer), state._replace(key_offsets=offsets)


def _appended(machine: Machine, spec: Spec, state: State, layer: Array, call: Call) -> tuple[State, Admitted]:
    """The state with the call's tokens in it, and what each row took."""
    job = _admission(spec, state.metadata, layer, call, mask=None)
    chunk = call.chunk
    inputs = job.inputs._replace(lengths=None)
    updated = job.updated._replace(lengths=state.metadata.lengths)
    if chunk.mask is not None or chunk.packing is not None:
        inputs = inputs._replace(counts=chunk.counts, valid=chunk.valid)
    if chunk.mask is not None:
        inputs = inputs._replace(unpadded=last_step.count_unpadded(chunk))
    kernel = Kernel("admit", lambda warp, *refs: job.body(warp, warp.index, 4, *refs[:3]), blocks=1)
    updated, admitted = machine.launch(kernel, inputs, updated, job.outputs)
    stored, metadata, offsets = _with_admission(machine, state, updated, admitted)
    layer = layer.clip(0, spec.layers - 1)
    new, offsets = _encoded(machine, spec, offsets, layer, admitted.lengths, call)
    stored = append.write_tokens(
        spec, stored, layer, metadata.table, admitted.lengths, admitted.counts, chunk, new
    )
    return State(stored, metadata._replace(lengths=updated.lengths), offsets), admitted


def _encoded(
    machine: Machine, spec: Spec, offsets: Array | None, layer: Array, lengths: Array, call: Call
) -> tuple[Encoded, Array | None]:
    """`append.encoded`, by the `encode` kernel if the cache is quantised."""
    assert call.key is not None
    chunk = call.chunk
    if offsets is None:
        return append.encoded(spec, offsets, layer, lengths, chunk, call.key, call.value)
    key, value = jax.tree.map(
        lambda array: launch.aligned(chunk.move_padding_last(array)), (call.key, call.value)
    )
    tokens = encode.NewTokens(key, value, lengths, layer)
    if (packing := chunk.packing) is not None:
        rows = packing.owners(chunk.tokens).rows
        tokens = tokens._replace(packed_rows=rows, packed_starts=jnp.asarray(packing.starts))
    return encode.encoded(machine, spec, tokens, offsets, before_decode=False)


def _admission(
    spec: Spec, metadata: CacheMetadata, layer: Array, call: Call, mask: Array | None
) -> decode.SideJob:
    inputs = admission.Inputs(metadata.lengths, layer, call.window, call.scoring.softcap, mask)
    updated = admission.Updated(metadata.overflowed, metadata.oldest)
    if (pool := metadata.pool) is not None:
        inputs = inputs._replace(table=pool.table, free=pool.free, rows=pool.rows)
        updated = updated._replace(references=pool.references, free_count=pool.free_count)
    if (form := last_step.form_of(spec, call.chunk)) is not None:
        updated = updated._replace(last_step=metadata.last_step)
    body = functools.partial(admission.admit, spec, call.chunk.tokens, form)
    return decode.SideJob(body, inputs, updated, admission.admitted_shapes(spec, call.chunk))


def _with_admission(machine: Machine, state: State, updated: admission.Updated, admitted: Admitted) -> State:
    """The state with the flags and pages that the admission decided. The caller updates the lengths."""
    stored = state.storage
    pool = state.metadata.pool
    if pool is not None and admitted.grants is not None:
        table, stored = paging.enter_pages(machine, admitted.grants, pool.table, stored)
        pool = pool._replace(table=table, references=updated.references, free_count=updated.free_count)
    metadata = state.metadata._replace(overflowed=updated.overflowed, oldest=updated.oldest, pool=pool)
    if updated.last_step is not None:
        metadata = metadata._replace(last_step=updated.last_step)
    return State(stored, metadata, state.key_offsets)
