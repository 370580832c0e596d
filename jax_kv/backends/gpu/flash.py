"""A decode step of `flash_attn_with_kvcache`.

It takes the decode and merge launches of `attend`. Keys that are appended with rotation or through a table
are stored by an earlier launch: rows may share pages, so one row may read a slot that another writes.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.backends.calls import FlashCall, FlashResults
from jax_kv.backends.gpu import decode, launch, merge
from jax_kv.backends.gpu.flash_admission import admitted
from jax_kv.backends.gpu.loops import take_turns
from jax_kv.backends.gpu.problem import Problem
from jax_kv.backends.gpu.tiles import Settings
from jax_kv.backends.gpu.vectors import Vectors
from jax_kv.backends.gpu.warp.kernel import Kernel, Machine
from jax_kv.backends.gpu.warp.lanes import Lanes, Ref
from jax_kv.backends.gpu.warp.warp import Warp
from jax_kv.backends.operands import Store
from jax_kv.cache.spec import round_up


def decode_step(machine: Machine, settings: Settings, store: Store, call: FlashCall) -> FlashResults:
    appends_first = call.new is not None and (call.rotary is not None or store.table is not None)
    return (_append_then_attend if appends_first else _attend_then_append)(machine, settings, store, call)


def _append_then_attend(machine: Machine, settings: Settings, store: Store, call: FlashCall) -> FlashResults:
    batch, tokens, heads, _ = call.query.shape
    rows = jax.ShapeDtypeStruct(call.lengths.shape, jnp.int32)
    rotated = call.rotary and jax.ShapeDtypeStruct(call.query.shape, call.query.dtype)
    vectors = batch * max(call.added * store.num_kv_heads, tokens * heads if call.rotary else 0)
    kernel = Kernel("append", _rotate_and_append, -(-vectors // 4))
    caches = (store.keys, store.values)
    (keys, values), (query, ends, queries) = machine.launch(
        kernel, (call, store.table), caches, (rotated, rows, rows)
    )
    store = Store(keys, values, table=store.table)
    query = call.query if query is None else query
    problem = Problem(query, store, call.key_range(ends, queries), call.scoring)
    return FlashResults(*launch.results(machine, settings, problem), store, queries > 0)


def _attend_then_append(machine: Machine, settings: Settings, store: Store, call: FlashCall) -> FlashResults:
    new = call.new and Store(*call.new)
    problem = Problem(call.query, store, call.key_range(call.lengths, None), call.scoring, new)
    job = decode.SideJob(_admit, (store, call), None, jax.ShapeDtypeStruct(call.lengths.shape, jnp.int32))
    partials, _, queries = decode.partial_results(machine, settings, problem, job)
    problem = problem._replace(key_range=call.key_range(call.lengths, queries))
    results, store, _ = merge.merged(machine, problem, partials)
    # XLA must not read `queries` between the two launches. See `Kernel.launches_dependents`.
    out, queries = lax.optimization_barrier((results.out, queries))
    return FlashResults(out, results.lse, store, queries > 0)


def _admit(
    warp: Warp, turn: Array, turns: int, inputs: tuple[Store, FlashCall], _: None, queries: Ref
) -> None:
    """A `SideJob` that gives each row to a warp. A row that does not fit is left with no queries."""
    store, call = inputs

    def admit(row: Array) -> None:
        warp.lanes.scatter(
            queries, row, jnp.where(admitted(warp.lanes, store, call, row), call.query.shape[1], 0)
        )

    take_turns(turn, turns, queries.shape[0], admit)


def _rotate_and_append(warp: Warp, inputs: Any, caches: tuple[Ref, Ref], outputs: Any, _: None) -> None:
    """A warp rotates one query, and stores one key and its value."""
    call, table = inputs
    query, ends, queries = outputs
    lanes = warp.lanes
    vector = 4 * warp.block + warp.index
    store = Store(*caches, table=table)
    batch, tokens, heads, dim = call.query.shape
    key, value = call.new
    feature = lanes.range(round_up(dim, 32))

    def rotate_query() -> None:
        row = lax.div(vector, tokens * heads)
        token = lax.rem(lax.div(vector, heads), tokens)
        position = lanes.gather(call.lengths, row) + token * int(call.queries_advance)
        lanes.scatter(
            query, feature, _rotated(lanes, call, call.query, vector, position), feature < dim, row=vector
        )

    def append() -> None:
        row, within = (split(vector, call.added * store.num_kv_heads) for split in (lax.div, lax.rem))
        token = lax.div(within, store.num_kv_heads)
        head = lax.rem(within, store.num_kv_heads)
        length = jnp.clip(lanes.gather(call.lengths, row), 0, store.slots_a_row)
        new = (
            _rotated(lanes, call, key, vector, length + token),
            lanes.gather(value, vector * dim + feature, feature < dim),
        )
        target = Vectors(warp, store).key_index(lanes, row, head, length + token)
        fits = admitted(lanes, store, call, row)
        for cache, numbers in zip(caches, new, strict=True):
            lanes.scatter(cache, feature, numbers, fits & (feature < dim), row=target)
        lanes.scatter(ends, row, length + call.added, within == 0)
        lanes.scatter(queries, row, jnp.where(fits, tokens, 0), within == 0)

    if query is not None:
        pl.when(vector < batch * tokens * heads)(rotate_query)
    pl.when(vector < batch * call.added * store.num_kv_heads)(append)


def _rotated(lanes: Lanes, call: FlashCall, array: Ref, vector: Array, position: Array) -> Array:
    """`attention.rotary.rotate` for one vector of the array, if the call has angles."""
    dim = array.shape[-1]
    feature = lanes.range(round_up(dim, 32))
    x = lanes.gather(array, vector * dim + feature, feature < dim)
    if call.rotary is None:
        return x
    positions, pairs = call.rotary[0].shape
    x = x.astype(jnp.float32)
    turns = feature < 2 * pairs
    second = feature & 1 != 0 if call.interleaved else feature >= pairs
    pair = feature >> 1 if call.interleaved else jnp.where(second, feature - pairs, feature)
    partner = feature + jnp.where(second, -1, 1) * (1 if call.interleaved else pairs)
    angle = jnp.clip(position, 0, positions - 1) * pairs + pair
    cos, sin = (lanes.gather(table, angle, turns).astype(jnp.float32) for table in call.rotary)
    other = lanes.gather(array, vector * dim + partner, turns).astype(jnp.float32)
    return jnp.where(turns, x * cos + jnp.where(second, other, -other) * sin, x)
