"""Admitting a chunk to a `KVCache` and storing it, in launches of their own."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jax_kv.attention.step import CacheLayer, Call
from jax_kv.backends.gpu import admission, decode, encode, launch, paging
from jax_kv.backends.gpu.warp.kernel import Kernel, Machine
from jax_kv.cache import storage
from jax_kv.cache.admission import Admitted
from jax_kv.cache.state import StepShape, count_trailing_real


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
    """`CacheLayer.encode`, by a kernel if the cache is quantised, and then `CacheLayer.write`."""
    chunk = call.chunk
    if not cache.spec.quantize:
        cache, new = cache.encode(call, admitted)
        return cache.write(call, admitted, new)
    key, value = jax.tree.map(
        lambda x: launch.pad_features(chunk.move_padding_last(x)), (call.key, call.value)
    )
    tokens = encode.NewTokens(key, value, admitted.lengths, cache.index)
    if (packing := chunk.packing) is not None:
        rows = packing.owners(chunk.tokens).rows
        tokens = tokens._replace(packed_rows=rows, packed_starts=jnp.asarray(packing.starts))
    stored, codes = encode.launch(machine, cache.spec, tokens, cache.state.storage, before_decode=False)
    state = cache.state._replace(storage=stored)
    return cache.update(storage.write_chunk(cache.spec, state, cache.index, admitted, chunk, codes))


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
