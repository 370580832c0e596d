"""The back end for every platform: an online softmax in a loop over the live blocks of each row."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv import derivatives
from jax_kv.attention.scoring import FLOOR, Attended, Scoring
from jax_kv.attention.step import Attend
from jax_kv.attention.visibility import UNBOUNDED, Visibility, Window
from jax_kv.backends import Implementation
from jax_kv.backends.base import Backend, Workload
from jax_kv.backends.fallback import choose_when_lowered
from jax_kv.cache import ragged
from jax_kv.cache.quantize import Encoded, decode
from jax_kv.cache.storage import Store

Item = TypeVar("Item")
_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class _Softmax(NamedTuple):
    """The state of the online softmax. `G` is the query heads for each key/value head."""

    position: Array  # The first key that is still to be read.
    acc: Array  # [K, G * T, value_dim]
    row_max: Array  # [K, G * T]
    row_sum: Array  # [K, G * T]


_Step = Callable[[_Softmax], _Softmax]


@dataclasses.dataclass(frozen=True)
class Blocking:
    """How the loop is cut up and ordered. The defaults are for an accelerator."""

    block_q: int = 256  # Tokens.
    block_bytes: int = 2**21  # Of float32 keys or scores: a block is used while it is in the chip's cache.
    short_block_k: int = 128  # Finishes a row without reading far past its end.
    few_queries: int = 64  # Up to this many queries, a block is treated as decode rather than prefill.
    short_block_q: int = 16  # Tokens, for the packed rows that have no more than `few_queries`.
    rows_in_turn: bool = False  # Takes the rows one after another, rather than side by side.
    keys_first: bool = False  # Makes few queries the right operand of their product, which a CPU repacks.
    barriers: bool = False  # Keeps XLA's CPU compiler from fusing steps into loops that it cannot vectorise.


@dataclasses.dataclass(frozen=True)
class XlaBackend(Backend):
    name: ClassVar[Implementation] = "xla"
    features: ClassVar[None] = None  # It is built on `Scoring.logits` and the cache's own code.

    on_cpu: Blocking = Blocking(rows_in_turn=True, keys_first=True, barriers=True)
    elsewhere: Blocking = Blocking()

    def find_obstacle(self, workload: Workload) -> None:
        return None

    def attend(self, query: Array, store: Store, visibility: Visibility, scoring: Scoring) -> Attended:
        attend = functools.partial(_attend_on_platform, self)
        if store.slot_major and len(query) > 1:
            whole = jax.jit(attend)
            attend = functools.partial(choose_when_lowered, self, whole, functools.partial(_map_rows, whole))
        attended = attend(query, store, visibility, scoring)
        return derivatives.forbid_if_used(
            attended, "a loop over each row's length has no reverse mode", forward=True
        )


def _map_rows(
    attend: Attend, query: Array, store: Store, visibility: Visibility, scoring: Scoring
) -> Attended:
    """Attention over flash-attn's arrays, in a form that the compiler can split by row over devices.

    A `KVCache` knows its sharding, but plain arrays on automatic axes do not, and a loop over their rows
    would make every device gather them whole. Here, where row `b` reads page `b`, no key leaves its device.
    """
    table = store.table
    if table is None and len(store.keys) > len(query):
        table = jnp.arange(len(query), dtype=jnp.int32)[:, None]
    own_pages = (store.keys, store.values) if table is None else None

    def attend_row(row: tuple) -> Attended:
        query, pages, table, visible, slopes = jax.tree.map(lambda array: array[None], row)
        keys, values = pages or (store.keys, store.values)
        visible = visible._replace(window=visibility.window)
        attended = attend(query, Store(keys, values, table=table), visible, scoring._replace(slopes=slopes))
        return jax.tree.map(lambda array: array[0], attended)

    by_row = visibility._replace(window=Window())  # The rows share the window.
    return jax.vmap(attend_row)((query, own_pages, table, by_row, scoring.slopes))


def _attend_on_platform(
    backend: XlaBackend, query: Array, store: Store, visibility: Visibility, scoring: Scoring
) -> Attended:
    attend = _attend_rows if visibility.packed_at is None else _attend_packed
    cpu = functools.partial(attend, backend.on_cpu)
    default = functools.partial(attend, backend.elsewhere)
    return lax.platform_dependent(query, store, visibility, scoring, cpu=cpu, default=default)


def _map_in_turn(function: Callable[[Item], Attended], xs: Item) -> Attended:
    """`lax.map`, with no loop for a single item."""
    if jax.tree.leaves(xs)[0].shape[0] > 1:
        return lax.map(function, xs)
    return jax.tree.map(lambda y: y[None], function(jax.tree.map(lambda x: x[0], xs)))


@jax.custom_batching.custom_vmap
def _in_any_row(condition: Array) -> Array:
    """Under `vmap`, one answer for all the rows. `lax.pmax` cannot give it inside a caller's `shard_map`."""
    return condition


_in_any_row.def_vmap(lambda _size, _batched, conditions: (conditions.any(), False))


def _while_any_row(unfinished: Callable[[_Softmax], Array], step: _Step, state: _Softmax) -> _Softmax:
    """`lax.while_loop` under the `vmap` over rows, with one condition for all rows, as checkify needs."""

    def step_if_unfinished(state: _Softmax) -> _Softmax:
        return jax.tree.map(functools.partial(jnp.where, unfinished(state)), step(state), state)

    return lax.while_loop(lambda state: _in_any_row(unfinished(state)), step_if_unfinished, state)


def _attend_rows(
    blocking: Blocking, query: Array, store: Store, visibility: Visibility, scoring: Scoring
) -> Attended:
    batch, tokens, heads, dim = query.shape
    blocks = -(-tokens // blocking.block_q)
    block = -(-tokens // blocks)
    query = jnp.pad(query, ((0, 0), (0, blocks * block - tokens), (0, 0), (0, 0)))
    loop = lax.while_loop if blocking.rows_in_turn else _while_any_row

    def attend_row(xs: tuple[Array, Array]) -> Attended:
        index, queries = xs
        firsts = jnp.arange(blocks, dtype=jnp.int32) * block
        return _map_in_turn(
            lambda x: _attend_block(blocking, x[0], index, x[1], store, visibility, scoring, loop),
            (queries, firsts),
        )

    rows = jnp.arange(batch, dtype=jnp.int32), query.reshape(batch, blocks, block, heads, dim)
    results = _map_in_turn(attend_row, rows) if blocking.rows_in_turn else jax.vmap(attend_row)(rows)
    return jax.tree.map(lambda array: array.reshape(batch, -1, *array.shape[3:])[:, :tokens], results)


def _attend_packed(
    blocking: Blocking, query: Array, store: Store, visibility: Visibility, scoring: Scoring
) -> Attended:
    """Rows with one query are a decode step. The others are cut into short or long blocks, by their count."""
    assert visibility.packed_at is not None
    _, total, heads, dim = query.shape
    starts = visibility.packed_at
    counts = visibility.query_counts

    def queries_at(tokens: Array) -> Array:
        return query[0].at[tokens].get(mode="clip")

    def put(results: Attended, tokens: Array, real: Array, new: Attended) -> Attended:
        places = jnp.where(real, tokens, total)
        return jax.tree.map(lambda array, some: array.at[places].set(some, mode="drop"), results, new)

    def attend_in_blocks(results: Attended, size: int, chosen: Array) -> Attended:
        blocks = jnp.where(chosen, -(-counts // size), 0)
        rows, ranks = ragged.end_to_end(blocks, total // size + len(counts))

        def attend_one_block(block: Array, results: Attended) -> Attended:
            row = rows[block]
            first = ranks[block] * size
            nth = first + jnp.arange(size, dtype=jnp.int32)
            new = _attend_block(
                blocking, queries_at(starts[row] + nth), row, first, store, visibility, scoring
            )
            return put(results, starts[row] + nth, nth < counts[row], new)

        return lax.fori_loop(jnp.int32(0), blocks.sum(dtype=jnp.int32), attend_one_block, results)

    single = visibility._replace(query_counts=(counts == 1).astype(jnp.int32))
    decoded = _attend_rows(blocking, queries_at(starts)[:, None], store, single, scoring)
    like = jnp.zeros_like(query, shape=(total, heads, store.value_dim(dim)))
    results = Attended(like, like[..., 0].astype(jnp.float32))
    results = put(results, starts, counts == 1, jax.tree.map(lambda array: array[:, 0], decoded))
    if total > 1:
        short = (counts > 1) & (counts <= blocking.few_queries)
        results = attend_in_blocks(results, min(blocking.short_block_q, total), short)
    if total > blocking.few_queries:
        results = attend_in_blocks(results, min(blocking.block_q, total), counts > blocking.few_queries)
    return jax.tree.map(lambda array: array[None], results)


def _attend_block(
    blocking: Blocking,
    query: Array,
    row: Array,
    first: Array,
    store: Store,
    visibility: Visibility,
    scoring: Scoring,
    loop: Callable[..., _Softmax] = lax.while_loop,
) -> Attended:
    """Attention for one block of queries: `query` `[T, H, D]` has the row's queries from `first` on."""
    tokens, heads, dim = query.shape
    kv_heads = store.num_kv_heads
    group = heads // kv_heads
    grouped = query.swapaxes(0, 1).reshape(kv_heads, group * tokens, dim)
    nth = first + jnp.tile(jnp.arange(tokens, dtype=jnp.int32), group)
    (low, high), distances_to = _find_visible(visibility, row, first, tokens, nth)
    slopes = scoring.slopes
    if slopes is not None:
        slopes = jnp.repeat(slopes[row], tokens).reshape(kv_heads, -1, 1)
    barrier: Callable[[Array], Array] = lax.optimization_barrier if blocking.barriers else jnp.asarray
    keys_first = blocking.keys_first and group * tokens <= blocking.few_queries
    columns = barrier(grouped.swapaxes(1, 2).astype(jnp.float32))

    def step(size: int, state: _Softmax) -> _Softmax:
        begin, keys, values = _load(store, row, state.position, size, query)
        size = keys.shape[1]
        if visibility.packed_at is not None and visibility.start is not None:
            # Packed keys may end anywhere in their page. Their order in a block must not depend on that.
            keys = jnp.roll(keys, begin - state.position, axis=1)
            values = jnp.roll(values, begin - state.position, axis=1)
            begin = state.position
        key_positions = begin + jnp.arange(size, dtype=jnp.int32)
        live = (key_positions >= state.position) & (key_positions < high)
        if keys_first:
            products = barrier(barrier(keys.astype(jnp.float32)) @ columns).swapaxes(1, 2)
        else:
            products = _einsum("kqd,ksd->kqs", grouped, keys)
        distance, seen = distances_to(key_positions)
        logits = scoring.logits(products, distance[None], slopes)
        logits = barrier(jnp.where(live[None] & seen, logits, -jnp.inf))
        row_max = jnp.maximum(state.row_max, logits.max(-1))
        decay = jnp.exp(state.row_max - row_max)
        weights = jnp.exp(logits - row_max[..., None])
        added = _einsum("kqs,ksd->kqd", weights.astype(values.dtype), _zero_unless(live[:, None], values))
        acc = state.acc * decay[..., None] + added
        row_sum = state.row_sum * decay + weights.sum(-1)
        return _Softmax(begin + size, acc, row_max, row_sum)

    def enough_keys_left(least: int, state: _Softmax) -> Array:
        return high - state.position >= least

    zeros = jnp.zeros_like(grouped, jnp.float32, (*grouped.shape[:2], store.value_dim(dim)))
    state = _Softmax(low, zeros, zeros[..., 0] + FLOOR, zeros[..., 0])
    for size, least in _choose_block_sizes(blocking, store, query):
        state = loop(functools.partial(enough_keys_left, least), functools.partial(step, size), state)
    sees_nothing = state.row_sum == 0
    # The log of 0 would make every tangent NaN in a later merge.
    row_sum = jnp.where(sees_nothing, 1, state.row_sum)
    out = state.acc / row_sum[..., None]
    lse = jnp.where(sees_nothing, -jnp.inf, state.row_max + jnp.log(row_sum))
    out = out.astype(query.dtype).reshape(heads, tokens, -1).swapaxes(0, 1)
    return Attended(out, lse.reshape(heads, tokens).T)


def _find_visible(
    visibility: Visibility, row: Array, first: Array, tokens: int, nth: Array
) -> tuple[tuple[Array, Array], Callable[[Array], tuple[Array, Array]]]:
    """What a block of `tokens` queries sees. The block starts at `first`, and `nth` indexes its queries.

    Returns the range of key positions to read, and a function from key positions to two matrices: each key's
    distance behind each query, and whether the query sees that key.
    """
    origin = visibility.first_position(row)
    window = visibility.window
    if visibility.chunk_mask is None:

        def compare_in_order(keys: Array) -> tuple[Array, Array]:
            distance = (origin + nth)[:, None] - keys[None]
            return distance, window.covers(distance)

        return visibility.key_range(row, first, first + tokens), compare_in_order
    every_depth = visibility.chunk_mask.depths[row]
    depths, stops, words = (array.at[row, nth].get(mode="clip") for array in visibility.chunk_mask)

    def compare_by_mask(keys: Array) -> tuple[Array, Array]:
        own = (keys - origin)[None]
        distance = depths[:, None] - jnp.where(own < 0, own, every_depth.at[own].get(mode="clip"))
        word = jnp.take(words, own[0] >> 5, axis=1, mode="clip")  # Each holds the bits of 32 keys.
        marked = (word >> (own & 31)) & 1 == 1
        return distance, jnp.where(own < 0, distance <= window.keys_before, marked)

    real = nth < visibility.query_counts[row]
    least_depth = jnp.where(real, depths, UNBOUNDED).min()
    last_stop = jnp.where(real, stops, 0).max()
    return visibility.key_range(row, least_depth, last_stop), compare_by_mask


@jax.custom_jvp
def _zero_unless(live: Array, values: Array) -> Array:
    """`values`, with 0 in the slots that are not `live`, since a zero weight does not cancel a NaN.

    The select is done on the bits, because a CPU would first widen 16-bit floats.
    """
    bits = lax.bitcast_convert_type(values, f"uint{8 * values.dtype.itemsize}")
    return lax.bitcast_convert_type(jnp.where(live, bits, 0), values.dtype)


_zero_unless.defjvps(None, lambda tangent, _, live, __: jnp.where(live, tangent, 0))


def _choose_block_sizes(blocking: Blocking, store: Store, query: Array) -> list[tuple[int, int]]:
    """Each loop's block size, and the fewest keys that must be left for it to take one.

    Long blocks spread the cost of an iteration. Short blocks finish a row without reading far past it.
    """
    tokens, heads, dim = query.shape
    bytes_a_key = 4 * max(store.num_kv_heads * dim, heads * tokens)
    fitting = 1 << (blocking.block_bytes // bytes_a_key).bit_length() >> 1  # Rounded down to a power of two.
    long = min(1024, max(blocking.block_q, fitting))
    if tokens > blocking.few_queries:
        return [(long, 1)]
    if store.slots_a_row < long:
        return [(blocking.short_block_k, 1)]
    return [(long, long * 3 // 4), (blocking.short_block_k, 1)]


def _load(store: Store, row: Array, position: Array, size: int, query: Array) -> tuple[Array, Array, Array]:
    """A block of about `size` keys that includes `position`: its first position, its keys and its values."""
    slots = store.slots
    index, slot = jnp.divmod(position, slots)
    pages = min(max(size // slots, 1), store.pages_a_row)
    size = min(size, slots)
    first_slot = jnp.minimum(slot, slots - size)

    def slice_page(array: Array, plane: int, page: Array) -> Array:
        zero = jnp.int32(0)
        if store.layer is None:
            block = lax.dynamic_slice(array, (page, first_slot, zero, zero), (1, size, *array.shape[2:]))
            return block[0].swapaxes(0, 1)
        starts = page, store.planes * store.layer + plane, zero, first_slot, zero
        return lax.dynamic_slice(array, starts, (1, 1, array.shape[2], size, array.shape[4]))[0, 0]

    def gather(array: Array, plane: int) -> Array:
        if pages == 1:
            return slice_page(array, plane, store.page(row, index))
        ids = store.page(row, index + jnp.arange(pages, dtype=jnp.int32))
        pieces = jax.vmap(functools.partial(slice_page, array, plane), out_axes=1)(ids)
        return pieces.reshape(len(pieces), pages * size, -1)

    def read(array: Array, plane: int, first: int, dim: int) -> Array:
        scales = None if store.scales is None else gather(store.scales, plane)[..., int(first > 0), None]
        offsets = None
        if store.key_offsets is not None and plane == first == 0:  # The keys, or MLA's values.
            offsets = lax.dynamic_index_in_dim(store.key_offsets, row, keepdims=False)[:, None, :dim]
        return decode(Encoded(gather(array, plane)[..., first : first + dim], scales, offsets), query.dtype)

    dim = query.shape[-1]
    keys = read(store.keys, 0, 0, dim)
    if store.joined is None:
        values = read(store.values, 1, 0, dim)
    else:
        values = read(store.values, 0, store.joined.value_start, store.joined.value_dim)
    return position - slot + first_slot, keys, values
