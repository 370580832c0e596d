"""The step on a `KVCache`, with its stages inside the kernels, where XLA would spend many launches on them.

Up to 16 tokens take two launches: `decode`, which also admits the rows, and `merge`, which also appends. A
quantised cache has `encode` before them, and a paged one has `paging` between them. These apply RoPE too.

Other calls take `admit`, `paging` and `encode` as the cache needs them, `write`, and then attention. Those
are the calls with more tokens or with packed rows, and the calls in which a device stores more rows than it
has queries for. A call that only reads is admitted by XLA.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.attention.scoring import Attended
from jax_kv.attention.step import CacheLayer, Call
from jax_kv.attention.visibility import Visibility
from jax_kv.backends.gpu import append, decode, encode, launch, merge, tiles
from jax_kv.backends.gpu.problem import Problem, Results
from jax_kv.backends.gpu.tiles import Tuning
from jax_kv.backends.gpu.warp.kernel import Machine
from jax_kv.cache import quantize
from jax_kv.cache.admission import Admitted
from jax_kv.cache.state import State
from jax_kv.cache.storage import Store

_SLICE_ALIGNMENT = 256  # bytes


def step(machine: Machine, tuning: Tuning, cache: CacheLayer, call: Call) -> tuple[Attended, CacheLayer]:
    if not tiles.can_rotate(call, _store_of_all_layers(cache)):
        call = call.apply_rotation()
    if call.key is None:
        cache, admitted = cache.admit(call)
        return _attend(machine, tuning, cache, call, admitted), cache
    run = _decode_step if tiles.is_decode_step(call) else _long_step
    attended, cache = run(machine, tuning, cache, call)
    # XLA must not read the new state before the last launch: see `Kernel.launches_dependents`. Nor should it
    # start on the next layer's admission, for which it would copy the arrays that this layer still reads.
    out, state = lax.optimization_barrier((attended.out, cache.state))
    return attended._replace(out=out), cache.update(state)


def _long_step(
    machine: Machine, tuning: Tuning, cache: CacheLayer, call: Call
) -> tuple[Attended, CacheLayer]:
    cache, admitted = append.admit(machine, cache, call)
    cache = append.write(machine, cache, call, admitted)
    return _attend(machine, tuning, cache, call, admitted), cache


def _decode_step(
    machine: Machine, tuning: Tuning, cache: CacheLayer, call: Call
) -> tuple[Attended, CacheLayer]:
    mask = call.chunk.mask
    if mask is not None and mask.dtype.itemsize > 4:
        mask = mask.astype(jnp.float32)
    if call.projected and not cache.spec.joined:
        call = _share_buffer(call)
    cache, new = _encode_for_decode(machine, cache, call, mask)

    visibility = call.visibility(cache.state.metadata.lengths, None)
    problem = _make_problem(call, _store_of_all_layers(cache), visibility)._replace(new=new, mask=mask)
    job = append.make_admission_job(cache, call, mask)
    partials, updated, admitted = decode.launch(machine, tuning, problem, job)
    cache = append.record_admission(machine, cache, updated, admitted)

    visibility = visibility._replace(end=admitted.lengths, query_counts=admitted.counts)
    problem = problem._replace(store=_store_of_all_layers(cache), visibility=visibility)
    results, store, lengths = merge.launch(machine, problem, partials, cache.state.metadata.lengths)
    metadata = cache.state.metadata._replace(lengths=lengths)
    cache = cache.update(State(store.to_encoded(), metadata))
    return _finish(cache, call, results), cache


def _share_buffer(call: Call) -> Call:
    """The same call, with its query, key and value as slices of one buffer.

    XLA ends each of the three projections with a launch, which adds up partial sums or a bias. It can fill
    one buffer in one launch, and it gives a kernel an aligned slice without copying it.
    """
    arrays = jax.tree.leaves((call.query, call.key, call.value))
    if any(array.size * array.dtype.itemsize % _SLICE_ALIGNMENT for array in arrays):
        return call
    buffer = lax.optimization_barrier(jnp.concatenate([array.ravel() for array in arrays]))
    pieces = lax.split(buffer, [array.size for array in arrays])
    query, key, value = (piece.reshape(array.shape) for piece, array in zip(pieces, arrays, strict=True))
    return call._replace(query=query, key=key, value=value)


def _encode_for_decode(
    machine: Machine, cache: CacheLayer, call: Call, mask: Array | None
) -> tuple[CacheLayer, Store]:
    """`CacheLayer.encode`, but the padding stays where it is."""
    assert call.key is not None
    spec = cache.spec
    state = cache.state
    if spec.joined and not spec.quantize:
        key = call.key if call.rotation is None else call.rotation.apply(call.key)
        return cache, Store.of(spec, quantize.encode_heads_first(spec, key, call.value), cache.layer)
    key, value = jax.tree.map(launch.pad_features, (call.key, call.value))
    if not spec.quantize:
        return cache, Store(key, value)
    tokens = encode.NewTokens(key, value, state.metadata.lengths, cache.layer, mask, rotation=call.rotation)
    stored, new = encode.launch(machine, spec, tokens, state.storage, before_decode=True)
    return cache.update(state._replace(storage=stored)), Store.of(spec, new, cache.layer)


def _attend(machine: Machine, tuning: Tuning, cache: CacheLayer, call: Call, admitted: Admitted) -> Attended:
    """Attends to keys that are all stored, and finishes the results."""
    if call.local_rows is None:
        store = _store_of_all_layers(cache)
        visibility = call.visibility(cache.state.metadata.lengths, admitted.counts)
    else:
        store = cache.view(call)
        visibility = call.visibility(*call.select_local((admitted.ends, admitted.counts)))
    chunk = call.local_chunk
    problem = _make_problem(call, store, visibility)
    if chunk.packing is not None:
        problem = problem._replace(owners=chunk.packing.owners(chunk.tokens))
    elif chunk.mask is not None:
        problem = problem._replace(ranks=chunk.ranks)
    return _finish(cache, call, launch.run_kernels(machine, tuning, problem))


def _make_problem(call: Call, store: Store, visibility: Visibility) -> Problem:
    query = launch.pad_features(call.query)
    return Problem(query, store, visibility, call.scoring, sinks=call.sinks, rotation=call.rotation)


def _store_of_all_layers(cache: CacheLayer) -> Store:
    """Storage that is not narrowed to the layer. The kernels do that, where XLA would spend a launch."""
    state = cache.state
    return Store.of(cache.spec, state.storage, cache.layer, state.metadata.table)


def _finish(cache: CacheLayer, call: Call, results: Results) -> Attended:
    """The kernels finish the output. They leave the log-sum-exp to XLA, since few callers want it."""
    attended = Attended(results.out[..., : cache.spec.value_dim], results.lse.swapaxes(1, 2))
    lse = jnp.where(call.local_chunk.real[..., None], attended.add_sinks(call.sinks).lse, -jnp.inf)
    return attended._replace(lse=lse)
