"""The back end for every platform: an online softmax in a loop over the live blocks of each row."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.backends.operands import FLOOR, Attended, KeyRange, Scoring, Store
from jax_kv.backends.protocol import Implementation, Request
from jax_kv.cache.formats import Encoded, decode

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class _Softmax(NamedTuple):
    position: Array  # The keys before it are done.
    acc: Array  # [K, G * T, D]
    row_max: Array  # [K, G * T]
    row_sum: Array  # [K, G * T]


@dataclasses.dataclass(frozen=True)
class Tiles:
    """How the loop is cut up and ordered. The defaults are for an accelerator."""

    block_q: int = 256  # Tokens.
    block_bytes: int = 2**21  # Of float32 keys or scores: a block is used while it is in the chip's cache.
    short_block_k: int = 128  # Finishes a row without reading far past its end.
    few_queries: int = 64
    rows_in_turn: bool = False  # Each for its own length, rather than side by side.
    keys_first: bool = False  # Makes few queries the right operand of their product, which a CPU repacks.
    barriers: bool = False  # Keeps XLA's CPU compiler from fusing steps into loops that it cannot vectorise.


@dataclasses.dataclass(frozen=True)
class XlaBackend:
    name: ClassVar[Implementation] = "xla"

    on_cpu: Tiles = Tiles(rows_in_turn=True, keys_first=True, barriers=True)
    elsewhere: Tiles = Tiles()

    def declines(self, request: Request) -> None:
        return None

    def attend(self, query: Array, store: Store, key_range: KeyRange, scoring: Scoring) -> Attended:
        cpu, default = (functools.partial(_attend_rows, tiles) for tiles in (self.on_cpu, self.elsewhere))
        return lax.platform_dependent(query, store, key_range, scoring, cpu=cpu, default=default)


def _in_turn(function: Callable[[Any], Any], xs: Any) -> Any:
    if jax.tree.leaves(xs)[0].shape[0] > 1:
        return lax.map(function, xs)
    return jax.tree.map(lambda y: y[None], function(jax.tree.map(lambda x: x[0], xs)))


def _attend_rows(tiles: Tiles, query: Array, store: Store, key_range: KeyRange, scoring: Scoring) -> Attended:
    batch, tokens, heads, dim = query.shape
    blocks = -(-tokens // tiles.block_q)
    block = -(-tokens // blocks)
    query = jnp.pad(query, ((0, 0), (0, blocks * block - tokens), (0, 0), (0, 0)))

    def row(xs: tuple[Array, Array]) -> Attended:
        index, queries = xs
        firsts = jnp.arange(blocks, dtype=jnp.int32) * block
        return _in_turn(
            lambda x: _attend_block(tiles, x[0], index, x[1], store, key_range, scoring), (queries, firsts)
        )

    rows = jnp.arange(batch, dtype=jnp.int32), query.reshape(batch, blocks, block, heads, dim)
    out, lse = _in_turn(row, rows) if tiles.rows_in_turn else jax.vmap(row)(rows)
    return Attended(out.reshape(batch, -1, heads, dim)[:, :tokens], lse.reshape(batch, -1, heads)[:, :tokens])


def _attend_block(
    tiles: Tiles, query: Array, row: Array, first: Array, store: Store, key_range: KeyRange, scoring: Scoring
) -> Attended:
    """`query` `[T, H, D]` is a row's queries from the `first` on."""
    tokens, heads, dim = query.shape
    kv_heads = store.num_kv_heads
    group = heads // kv_heads
    packed = query.swapaxes(0, 1).reshape(kv_heads, group * tokens, dim)
    positions = key_range.position(row) + first + jnp.tile(jnp.arange(tokens, dtype=jnp.int32), group)
    slopes = scoring.slopes
    if slopes is not None:
        slopes = jnp.repeat(slopes[row], tokens).reshape(kv_heads, -1, 1)
    low, high = key_range.visible(row, first, first + tokens)
    settle: Callable[[Array], Array] = lax.optimization_barrier if tiles.barriers else jnp.asarray
    keys_first = tiles.keys_first and group * tokens <= tiles.few_queries
    columns = settle(packed.swapaxes(1, 2).astype(jnp.float32))

    def step(size: int, state: _Softmax) -> _Softmax:
        begin, keys, values = _load(store, row, state.position, size, query)
        size = keys.shape[1]
        key_positions = begin + jnp.arange(size, dtype=jnp.int32)
        live = (key_positions >= state.position) & (key_positions < high)
        if keys_first:
            products = settle(settle(keys.astype(jnp.float32)) @ columns).swapaxes(1, 2)
        else:
            products = _einsum("kqd,ksd->kqs", packed, keys)
        distance = positions[:, None] - key_positions
        seen = live & key_range.window().covers(distance)
        logits = settle(jnp.where(seen, scoring.logits(products, distance, slopes), -jnp.inf))
        row_max = jnp.maximum(state.row_max, logits.max(-1))
        decay, weights = jnp.exp(state.row_max - row_max), jnp.exp(logits - row_max[..., None])
        added = _einsum("kqs,ksd->kqd", weights.astype(values.dtype), _zero_unless(live[:, None], values))
        acc, row_sum = state.acc * decay[..., None] + added, state.row_sum * decay + weights.sum(-1)
        return _Softmax(begin + size, acc, row_max, row_sum)

    def remain(least: int, state: _Softmax) -> Array:
        return high - state.position >= least

    zeros = jnp.zeros_like(packed, jnp.float32)
    state = _Softmax(low, zeros, zeros[..., 0] + FLOOR, zeros[..., 0])
    for size, least in _block_sizes(tiles, store, query):
        state = lax.while_loop(functools.partial(remain, least), functools.partial(step, size), state)
    out = state.acc / jnp.where(state.row_sum > 0, state.row_sum, 1)[..., None]
    lse = state.row_max + jnp.log(state.row_sum)
    return Attended(
        out.astype(query.dtype).reshape(heads, tokens, dim).swapaxes(0, 1), lse.reshape(heads, tokens).T
    )


def _zero_unless(live: Array, values: Array) -> Array:
    """A zero weight does not cancel a NaN in an unused slot. Selecting bits spares a CPU widening them."""
    bits = lax.bitcast_convert_type(values, f"uint{8 * values.dtype.itemsize}")
    return lax.bitcast_convert_type(jnp.where(live, bits, 0), values.dtype)


def _block_sizes(tiles: Tiles, store: Store, query: Array) -> list[tuple[int, int]]:
    """Each loop's block size, and the fewest keys that must be left for it to take one.

    Long blocks spread the cost of an iteration. Short ones finish a row without reading far past its end.
    """
    tokens, heads, dim = query.shape
    bytes_a_key = 4 * max(store.num_kv_heads * dim, heads * tokens)
    long = min(1024, max(tiles.block_q, 1 << (tiles.block_bytes // bytes_a_key).bit_length() >> 1))
    if tokens > tiles.few_queries:
        return [(long, 1)]
    if store.slots_a_row < long:
        return [(tiles.short_block_k, 1)]
    return [(long, long * 3 // 4), (tiles.short_block_k, 1)]


def _load(store: Store, row: Array, position: Array, size: int, query: Array) -> tuple[Array, Array, Array]:
    """Where a run of about `size` keys that includes `position` begins, then its keys and values."""
    slots = store.slots
    index, slot = jnp.divmod(position, slots)
    pages = min(max(size // slots, 1), store.pages_a_row)
    size = min(size, slots)
    first_slot = jnp.minimum(slot, slots - size)

    def piece(array: Array, plane: int, page: Array) -> Array:
        zero = jnp.int32(0)
        if store.layer is None:
            block = lax.dynamic_slice(array, (page, first_slot, zero, zero), (1, size, *array.shape[2:]))
            return block[0].swapaxes(0, 1)
        starts = page, 2 * store.layer + plane, zero, first_slot, zero
        return lax.dynamic_slice(array, starts, (1, 1, array.shape[2], size, array.shape[4]))[0, 0]

    def gather(array: Array, plane: int) -> Array:
        if pages == 1:
            return piece(array, plane, store.page(row, index))
        ids = store.page(row, index + jnp.arange(pages, dtype=jnp.int32))
        pieces = jax.vmap(functools.partial(piece, array, plane), out_axes=1)(ids)
        return pieces.reshape(len(pieces), pages * size, -1)

    def read(array: Array, plane: int) -> Array:
        scales = None if store.scales is None else gather(store.scales, plane)
        return decode(Encoded(gather(array, plane)[..., : query.shape[-1]], scales), query.dtype)

    return position - slot + first_slot, read(store.keys, 0), read(store.values, 1)
