"""The step on a sharded cache: each device runs it on its own rows and heads."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax

from jax_kv import sharding
from jax_kv.attention.scoring import Attended
from jax_kv.attention.step import CacheLayer, Call
from jax_kv.cache import programs
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State

StepFunction = Callable[[CacheLayer, Call], tuple[Attended, CacheLayer]]


def run_on_mesh(step: StepFunction, cache: CacheLayer, call: Call) -> tuple[Attended, State]:
    """Runs a back end's `step` on each device's part of the cache."""
    spec = cache.spec
    if call.query.shape[2] % spec.stored_heads:
        return _run_with_even_groups(step, cache, call)
    if programs.partition_queries(spec, call.chunk)[0] != programs.partition_keys(spec, call.chunk)[0]:
        call = call.apply_rotation()  # A device's queries and its keys are of different rows.
    state_specs = State.partition(spec)
    in_specs = state_specs, P(), _partition_call(spec, call)
    out_specs = programs.partition_queries(spec, call.chunk), state_specs
    on_device = functools.partial(_run_on_device, step, spec)
    return sharding.on_each_shard(spec.mesh, on_device, in_specs, out_specs)(cache.state, cache.layer, call)


def _partition_call(spec: Spec, call: Call) -> Call:
    """A `PartitionSpec` for each array of the call."""
    rows = spec.mesh_axes(0)
    heads = spec.mesh_axes(2)
    whole = jax.tree.map(lambda _: P(), call)
    tokens = programs.partition_keys(spec, call.chunk)
    specs = whole._replace(
        query=programs.partition_queries(spec, call.chunk),
        key=tokens,
        value=tokens,
        chunk=programs.partition_chunk(spec, call.chunk),
        scoring=whole.scoring._replace(slopes=P(rows, heads)),
        sinks=P(heads),
        rotation=jax.tree.map(lambda table: P(rows if len(table) > 1 else None), call.rotation),
    )

    def fit_rank(axes: P, array: Array | None) -> P | None:
        """Slopes and sinks may lack their leading axes, and broadcast."""
        return None if array is None else P(*axes[max(len(axes) - array.ndim, 0) :])

    return jax.tree.map(fit_rank, specs, call)


def _run_on_device(
    step: StepFunction, spec: Spec, state: State, layer: Array, call: Call
) -> tuple[Attended, State]:
    row_axes = spec.mesh_axes(0)
    query_rows = call.chunk.batch // spec.shards(0)
    key, value = programs.select_local_heads(spec, (call.key, call.value))
    chunk = dataclasses.replace(call.chunk, batch=len(state.metadata.lengths))
    call = call._replace(key=key, value=value, chunk=chunk)
    if query_rows < chunk.batch:  # A pool is replicated over the devices that split the rows.
        first = lax.axis_index(row_axes) * query_rows
        call = call._replace(local_rows=first + jnp.arange(query_rows, dtype=jnp.int32))
    attended, cache = step(CacheLayer(spec, state, layer), call)
    if chunk.packing is not None and spec.shards(0) > 1:
        # Each device has the results of its own rows' tokens, and sees the others' as padding.
        real = call.local_chunk.real[..., None]
        out = lax.psum(attended.out, row_axes)
        lse, owners = lax.psum((jnp.where(real, attended.lse, 0), real.astype(jnp.int32)), row_axes)
        attended = Attended(out, jnp.where(owners > 0, lse, -jnp.inf))
    return attended, cache.state


def _run_with_even_groups(step: StepFunction, cache: CacheLayer, call: Call) -> tuple[Attended, State]:
    """Repeats some query heads, so that they divide evenly among the copies of a key/value head."""
    spec = cache.spec
    heads = np.arange(call.query.shape[2], dtype=np.int32).reshape(spec.num_kv_heads, -1)
    repeated = np.pad(heads, [(0, 0), (0, -heads.shape[1] % spec.head_copies)], mode="edge").ravel()
    _, originals = np.unique(repeated, return_index=True)
    by_row = P(programs.partition_queries(spec, call.chunk)[0])

    def take_heads(array: Array, indices: np.ndarray, axis: int, out: P) -> Array:
        if not array.ndim:
            return array
        return sharding.partition_on(spec.mesh, lambda x: jnp.take(x, indices, axis, mode="clip"), out)(array)

    slopes, sinks = jax.tree.map(
        lambda x: take_heads(x, repeated, -1, P()), (call.scoring.slopes, call.sinks)
    )
    query = take_heads(call.query, repeated, 2, by_row)
    call = call._replace(query=query, scoring=call.scoring._replace(slopes=slopes), sinks=sinks)
    attended, state = run_on_mesh(step, cache, call)
    return jax.tree.map(lambda x: take_heads(x, originals, 2, by_row), attended), state
