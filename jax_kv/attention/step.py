"""One cached step, compiled: append the real tokens, then attend. Its arguments are checked already."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from jax_kv import compat
from jax_kv.backends.calls import Call
from jax_kv.backends.operands import Attended, KeyRange, Scoring, Store
from jax_kv.backends.protocol import Backend, WholeSteps
from jax_kv.cache import append, padding, placement
from jax_kv.cache.formats import Encoded
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State


@functools.partial(jax.jit, static_argnums=(0, 1))
def step(spec: Spec, backend: Backend, state: State, layer: Array, call: Call) -> tuple[Array, State]:
    rows, stored_rows, heads = spec.mesh_axes(0), placement.stored_rows(spec), spec.mesh_axes(2)
    queries, tokens, whole = P(rows, None, heads), P(stored_rows, None, heads), P()
    scoring = Scoring._make((whole, whole, P(rows, heads)))
    axes = Call._make((queries, tokens, tokens, P(stored_rows), scoring, whole, P(heads), whole))
    # Slopes and sinks may lack their leading axes, and broadcast.
    inputs = jax.tree.map(
        lambda axes, array: None if array is None else P(*axes[max(len(axes) - array.ndim, 0) :]), axes, call
    )
    layout, local = placement.partition(spec), functools.partial(_step, spec, backend)
    sharded = placement.on_each_shard(spec, local, (layout, whole, inputs), (queries, layout))
    return sharded(state, layer, call)


def _step(spec: Spec, backend: Backend, state: State, layer: Array, call: Call) -> tuple[Array, State]:
    """The step on one device's rows and heads."""
    if len(call.key) > len(call.query):
        call = call._replace(first_row=lax.axis_index(spec.mesh_axes(0)) * len(call.query))
    if isinstance(backend, WholeSteps):
        return backend.step(spec, state, layer, call, functools.partial(_unfused, spec))
    return _unfused(spec, backend, state, layer, call)


def _unfused(spec: Spec, backend: Backend, state: State, layer: Array, call: Call) -> tuple[Array, State]:
    (query, key, value, mask, scoring, window, sinks, _), own = call, call.own
    tokens, real, scoring = key.shape[1], call.real, scoring.normalised(len(query), query.shape[2])
    counts = jnp.where(state.metadata.frozen, 0, real.sum(1, dtype=jnp.int32))
    valid = call.valid & (layer >= 0) & (layer < spec.layers)
    layer = layer.clip(0, spec.layers - 1)
    plan = append.plan(spec, state.metadata.of_layer(layer), counts, tokens, window, valid)

    padded = mask is not None and tokens > 1
    if padded:
        query = padding.reorder(query, own(padding.real_first(real)))
    new = append.packed(spec, key, value, real if padded else None)

    key_range = KeyRange.causal(own(plan.after.lengths), own(plan.counts), window)
    if append.evicts_own_window(spec, tokens):
        attended = _attend_before_writing(backend, query, state.storage, layer, new, key_range, scoring)
        stored = _write_after(attended, spec, state.storage, layer, plan, new)
    else:
        stored = append.write(spec, state.storage, layer, plan, new)
        table = own(plan.after.table)
        attended = backend.attend(query, Store.of(stored, layer, table), key_range, scoring)

    out = attended.with_sinks(sinks).out
    if padded:
        out = padding.reorder(out, own(padding.ranks(real)))
    out = jnp.where(key_range.queries[:, None, None, None] == 0, jnp.nan, out)
    out = jnp.where(own(real)[..., None, None], out, 0)
    return out, State(stored, state.metadata.with_layer(layer, plan.after))


def _attend_before_writing(
    backend: Backend,
    query: Array,
    ring: Encoded,
    layer: Array,
    new: Encoded,
    key_range: KeyRange,
    scoring: Scoring,
) -> Attended:
    """A long chunk attends to the ring as it stands and to itself, and the two results are merged."""
    before = key_range.end - key_range.queries
    past = backend.attend(
        query, Store.of(ring, layer), key_range._replace(end=before, origin=before), scoring
    )
    chunk = backend.attend(
        query, Store.of(new, jnp.int32(0)), key_range._replace(end=key_range.queries), scoring
    )
    return past.merge(chunk)


def _write_after(
    read: Attended, spec: Spec, ring: Encoded, layer: Array, plan: append.Plan, new: Encoded
) -> Encoded:
    """XLA copies the ring unless the write waits for the read."""
    if compat.DROPS_BARRIERS_EARLY:
        # The counts are made to depend on the result, through a bound that they never exceed.
        bound = new.data.shape[3] + (read.lse[0, 0, 0] > 0).astype(jnp.int32)
        plan = plan._replace(counts=jnp.minimum(plan.counts, bound))
    else:
        _, ring = lax.optimization_barrier((read, ring))
    return append.write(spec, ring, layer, plan, new)
