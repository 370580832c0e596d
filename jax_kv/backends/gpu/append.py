"""Admitting a chunk to a `KVCache` and storing it, in launches of their own."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jax_kv.attention.scoring import Scoring
from jax_kv.attention.step import CacheLayer, Call
from jax_kv.attention.visibility import Window
from jax_kv.backends.gpu import admission, decode, encode, launch, paging
from jax_kv.backends.gpu import write as writing
from jax_kv.backends.gpu.tiles import Tuning
from jax_kv.backends.gpu.warp.kernel import Kernel, Machine
from jax_kv.cache.admission import Admitted
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State, StepShape, count_trailing_real


def append(
    machine: Machine,
    _: Tuning,
    spec: Spec,
    state: State,
    layer: Array,
    chunk: Chunk,
    key: Array,
    value: Array | None,
) -> State:
    """`Writer.append`: the stages of a step that come before attention, which read no query and no scale."""
    call = Call(key, key, value, chunk, Scoring(jnp.ones(1)), Window())
    cache, admitted = admit(machine, CacheLayer(spec, state, layer), call)
    return write(machine, cache, call, admitted).state


def admit(machine: Machine, cache: CacheLayer, call: Call) -> tuple[CacheLayer, Admitted]:
    """`CacheLayer.admit`, in a launch of its own."""
    chunk = call.chunk
    job = make_admission_job(cache, call, mask=None)
    inputs = job.inputs._replace(lengths=None)
    if chunk.mask is not None or chunk.packing is not None:
        inputs = inputs._replace(counts=chunk.counts, valid=chunk.valid)
    if chunk.mask is not None:
        inputs = inputs._replace(trailing_real=count_trailing_real(chunk))
    updated = job.updated._replace(lengths=cache.state.metadata.lengths)
    updated, admitted = machine.launch(Kernel("admit", job.run_alone, blocks=1), inputs, updated, job.outputs)
    cache = record_admission(machine, cache, updated, admitted)
    return cache, Admitted(admitted.lengths, admitted.lengths + admitted.counts, admitted.counts)


def write(machine: Machine, cache: CacheLayer, call: Call, admitted: Admitted) -> CacheLayer:
    """`CacheLayer.write` in one launch, after a launch for `CacheLayer.encode` if the cache is quantised."""
    assert call.key is not None
    chunk = call.chunk
    stored = cache.state.storage
    new: writing.Given | Encoded = writing.Given(call.key, call.value)
    if cache.spec.quantize:
        key, value = jax.tree.map(launch.pad_features, (call.key, call.value))
        tokens = _describe_rows(encode.NewTokens(key, value, admitted.lengths, cache.layer), chunk)
        stored, new = encode.launch(machine, cache.spec, tokens, stored, before_decode=False)
    destination = writing.Destination(
        admitted.lengths,
        admitted.counts,
        cache.layer,
        cache.state.metadata.table,
        None if chunk.packing is None else jnp.asarray(chunk.packing.starts),
        chunk.ranks if chunk.scattered else None,
    )
    stored = writing.launch(machine, cache.spec, new, destination, stored)
    return cache.update(cache.state._replace(storage=stored))


def _describe_rows(tokens: encode.NewTokens, chunk: Chunk) -> encode.NewTokens:
    """Tells `encode` where each row starts. Scattered rows pass as packed ones, so that no token moves."""
    if chunk.packing is not None:
        rows = chunk.packing.owners(chunk.tokens).rows
        return tokens._replace(packed_rows=rows, packed_starts=jnp.asarray(chunk.packing.starts))
    if not chunk.scattered:
        return tokens
    key, value = jax.tree.map(lambda x: x.reshape(1, -1, *x.shape[2:]), (tokens.key, tokens.value))
    rows = jnp.arange(chunk.batch * chunk.tokens, dtype=jnp.int32) // chunk.tokens
    starts = jnp.arange(chunk.batch, dtype=jnp.int32) * chunk.tokens + chunk.real.argmax(1)
    return tokens._replace(key=key, value=value, packed_rows=rows, packed_starts=starts)


def make_admission_job(cache: CacheLayer, call: Call, mask: Array | None) -> admission.AdmissionJob:
    spec = cache.spec
    metadata = cache.state.metadata
    inputs = admission.AdmissionInputs(
        metadata.lengths, cache.layer, call.window.left, call.scoring.softcap, mask
    )
    updated = admission.AdmissionState(metadata.overflowed, metadata.oldest)
    if (pool := metadata.pool) is not None:
        inputs = inputs._replace(table=pool.table, free=pool.free, rows=pool.rows)
        updated = updated._replace(references=pool.references, free_count=pool.free_count)
    step_shape = StepShape.of(spec, call.chunk)
    if step_shape is not None:
        updated = updated._replace(last_step=metadata.last_step)
    body = functools.partial(admission.admit, spec, call.chunk.tokens, step_shape)
    return decode.SideJob(body, inputs, updated, admission.declare_outputs(spec, call.chunk))


def record_admission(
    machine: Machine,
    cache: CacheLayer,
    updated: admission.AdmissionState,
    admitted: admission.AdmissionOutputs,
) -> CacheLayer:
    """The cache with the arrays that the admission updated, and with the pages that it granted."""
    stored = cache.state.storage
    pool = cache.state.metadata.pool
    if pool is not None and admitted.grants is not None:
        table, stored = paging.enter_pages(machine, admitted.grants, pool.table, stored)
        assert updated.references is not None
        assert updated.free_count is not None
        pool = pool._replace(table=table, references=updated.references, free_count=updated.free_count)
    metadata = cache.state.metadata._replace(overflowed=updated.overflowed, oldest=updated.oldest, pool=pool)
    if updated.lengths is not None:
        metadata = metadata._replace(lengths=updated.lengths)
    if updated.last_step is not None:
        metadata = metadata._replace(last_step=updated.last_step)
    return cache.update(cache.state._replace(storage=stored, metadata=metadata))
