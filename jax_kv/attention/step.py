"""One cached step, compiled: append the real tokens, then attend. Its arguments are checked already."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax

from jax_kv import compat, sharding
from jax_kv.backends.base import Backend, WholeSteps
from jax_kv.backends.calls import Call
from jax_kv.backends.operands import UNBOUNDED, Attended, KeyRange, Scoring, Store
from jax_kv.cache import append, placement
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.formats import Encoded
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def step(
    spec: Spec, backend: Backend, return_lse: bool, state: State, layer: Array, call: Call
) -> tuple[list[Array], State]:
    """Returns a list of the output and, if it is asked for, the log-sum-exp."""
    rows = spec.mesh_axes(0)
    heads = spec.mesh_axes(2)
    whole = P()
    if call.query.shape[2] % spec.stored_heads:
        return _with_even_groups(spec, backend, return_lse, state, layer, call)
    queries = placement.of_queries(spec, call.chunk)
    tokens = placement.of_keys(spec, call.chunk)
    scoring = Scoring._make((whole, whole, P(rows, heads)))
    chunk = placement.of_chunk(spec, call.chunk)
    split: dict[str, Any] = {"query": queries, "key": tokens, "value": tokens, "sinks": P(heads)}
    axes = Call._make([whole] * len(Call._fields))._replace(chunk=chunk, scoring=scoring, **split)
    # Slopes and sinks may lack their leading axes, and broadcast.
    inputs = jax.tree.map(
        lambda axes, array: None if array is None else P(*axes[max(len(axes) - array.ndim, 0) :]), axes, call
    )
    layout = placement.partition(spec)
    local = functools.partial(_step, spec, backend, return_lse)
    sharded = sharding.on_each_shard(spec.mesh, local, (layout, whole, inputs), (queries, layout))
    return sharded(state, layer, call)


def _with_even_groups(
    spec: Spec, backend: Backend, return_lse: bool, state: State, layer: Array, call: Call
) -> tuple[list[Array], State]:
    """Repeats some query heads, so that they divide evenly among the copies of a key/value head."""
    heads = np.arange(call.query.shape[2], dtype=np.int32).reshape(spec.num_kv_heads, -1)
    repeated = np.pad(heads, [(0, 0), (0, -heads.shape[1] % spec.head_copies)], mode="edge").ravel()
    _, originals = np.unique(repeated, return_index=True)
    by_row = P(placement.of_queries(spec, call.chunk)[0])

    def pick(array: Any, indices: np.ndarray, axis: int, out: P) -> Any:
        if array is None or not array.ndim:
            return array
        return sharding.partition_on(spec.mesh, lambda x: jnp.take(x, indices, axis, mode="clip"), out)(array)

    call = call._replace(
        query=pick(call.query, repeated, 2, by_row),
        scoring=call.scoring._replace(slopes=pick(call.scoring.slopes, repeated, -1, P())),
        sinks=pick(call.sinks, repeated, -1, P()),
    )
    results, state = step(spec, backend, return_lse, state, layer, call)
    return [pick(result, originals, 2, by_row) for result in results], state


def _step(
    spec: Spec, backend: Backend, return_lse: bool, state: State, layer: Array, call: Call
) -> tuple[list[Array], State]:
    """The step on one device's rows and heads."""
    row_axes = spec.mesh_axes(0)
    own_rows = call.chunk.batch // spec.shards(0)
    key, value = placement.own_heads(spec, (call.key, call.value))
    chunk = dataclasses.replace(call.chunk, batch=len(state.metadata.lengths))
    call = call._replace(key=key, value=value, chunk=chunk)
    if own_rows < call.chunk.batch:  # A pool is replicated over the devices that split the rows.
        call = call._replace(rows=lax.axis_index(row_axes) * own_rows + jnp.arange(own_rows, dtype=jnp.int32))
    if isinstance(backend, WholeSteps):
        (out, lse), state = backend.step(spec, state, layer, call, functools.partial(_unfused, spec))
    else:
        (out, lse), state = _unfused(spec, backend, state, layer, call)
    if call.chunk.packing is not None and spec.shards(0) > 1:
        # Each device has the results of its own rows' tokens, and sees the others' as padding.
        real = call.own_chunk.real[..., None]
        out, lse, owners = lax.psum((out, jnp.where(real, lse, 0), real.astype(jnp.int32)), row_axes)
        lse = jnp.where(owners > 0, lse, -jnp.inf)
    return [out, lse] if return_lse else [out], state


def _unfused(spec: Spec, backend: Backend, state: State, layer: Array, call: Call) -> tuple[Attended, State]:
    """The step around a back end's `attend`: admit the rows, write the new tokens, then attend."""
    if call.key is None:
        state, counts = call.admitted_queries(spec, state, layer)
        layer = layer.clip(0, spec.layers - 1)
        plan = append.Plan(state.metadata.of_layer(layer), counts, None)
        new = None
        offsets = state.key_offsets
    else:
        layer, plan = append.admit(spec, state.metadata, layer, call.chunk, call.window, call.valid)
        new, offsets = append.encoded(
            spec, state.key_offsets, layer, plan.lengths_before, call.chunk, call.key, call.value
        )
    chunk = call.chunk
    stored = state.storage
    own_offsets = call.own_offsets(offsets, layer)
    key_range = call.key_range(call.own(plan.after.lengths), call.own(plan.counts))
    query = call.own_chunk.move_padding_last(call.query)
    scoring = call.scoring.normalised(len(key_range.end), query.shape[2])

    if new is not None and append.evicts_own_window(spec, chunk.tokens):
        ring = Store.of(spec, stored, layer, None, own_offsets)
        fresh = Store.of(spec, new, jnp.int32(0), None, own_offsets)
        attended = _attend_before_writing(backend, query, ring, fresh, key_range, scoring)
        stored = _write_after(attended, spec, stored, layer, plan, chunk, new)
    else:
        stored = stored if new is None else append.write(spec, stored, layer, plan, chunk, new)
        store = Store.of(spec, stored, layer, call.own(plan.after.table), own_offsets)
        attended = backend.attend(query, store, key_range, scoring)
        if chunk.chunk_mask is not None:
            plan = _ready_for_keep(attended, plan)
    if new is None:
        metadata = state.metadata.with_layer(layer, plan.after)
    else:
        metadata = append.commit(spec, state.metadata, layer, plan, chunk)
    return call.finished(attended, key_range.queries > 0), State(stored, metadata, offsets)


def _attend_before_writing(
    backend: Backend, query: Array, ring: Store, new: Store, key_range: KeyRange, scoring: Scoring
) -> Attended:
    """A long chunk attends to the ring as it stands and to itself, and the two results are merged."""
    before = key_range.end - key_range.queries
    starts = key_range.packed_at
    past = backend.attend(query, ring, key_range._replace(end=before, origin=before), scoring)
    if starts is None:
        return past.merge(backend.attend(query, new, key_range._replace(end=key_range.queries), scoring))
    new = dataclasses.replace(new, table=jnp.zeros_like(starts)[:, None])  # All rows read the one page.
    own = key_range._replace(start=starts, end=starts + key_range.queries)
    return past.merge(backend.attend(query, new, own, scoring))


def _write_after(
    read: Attended, spec: Spec, ring: Encoded, layer: Array, plan: append.Plan, chunk: Chunk, new: Encoded
) -> Encoded:
    """`append.write`, made to wait for the `read`. Otherwise XLA copies the ring."""
    if compat.DROPS_BARRIERS_EARLY:
        plan = plan._replace(counts=_waiting_for(read, plan.counts))
    else:
        _, ring = lax.optimization_barrier((read, ring))
    return append.write(spec, ring, layer, plan, chunk, new)


def _ready_for_keep(read: Attended, plan: append.Plan) -> append.Plan:
    """The plan, with lengths that wait for the `read`.

    A `keep` may follow and move tokens, and XLA copies the cache unless `keep` waits for the read. `keep`
    needs the lengths, so it then does.
    """
    lengths = _waiting_for(read, plan.after.lengths)
    if jax.typeof(lengths) != jax.typeof(plan.after.lengths):
        return plan  # In a caller's `shard_map` the lengths would start to vary over the heads' axes.
    return plan._replace(after=plan.after._replace(lengths=lengths))


def _waiting_for(read: Attended, counts: Array) -> Array:
    """The same counts, with a false dependency on `read`: XLA cannot tell that the bound is never met."""
    return jnp.minimum(counts, UNBOUNDED + (read.lse[0, 0, 0] > 0).astype(jnp.int32))
