"""Copying live tokens between a cache and the host, a few megabytes at a time."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax

from jax_kv import checks, sharding
from jax_kv.cache import addressing, entries, pages, placement, programs, quantize, storage
from jax_kv.cache.addressing import Places
from jax_kv.cache.last_step import LastStep
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import Spec, axis_names
from jax_kv.cache.state import CacheMetadata, State
from jax_kv.cache.token_order import TokenOrder, Tokens

_BATCH_BYTES = 4 << 20
_FEWEST_TOKENS = 256  # In a batch, so that small caches of one kind share a compilation.

# Where a batch is to be stored: the page table, the tokens, and which of those are not filler.
_Destination = tuple[Array | None, Tokens, Array]
# For tokens that are encoded afresh: each token's key offset in the file, and in the new cache.
_Conversion = tuple[Array | None, Array | None]

_pool_of = jax.jit(pages.pool_of, static_argnums=1)


class Contents(NamedTuple):
    """A cache's live tokens on the host, with no padding and no copies of heads."""

    parts: list[Encoded]  # As in `entries`: keys and values `[tokens, K, dim]`, in a `TokenOrder`.
    key_offsets: np.ndarray | None  # float32 [L, B, K, D] if quantised; 0 where a row is empty


class RowNotes(NamedTuple):
    """The rest of `CacheMetadata`, beside what a `TokenOrder` says, as a file holds it."""

    overflowed: np.ndarray  # bool [L, B]
    last_step: np.ndarray  # int32 [B, fields]; 0 in a row whose record no call would read
    rotated: np.ndarray  # bool [B]

    @classmethod
    def of(cls, metadata: Any) -> "RowNotes":
        """From a `CacheMetadata` on the host."""
        matters = LastStep.of(metadata.last_step).matters(metadata.lengths)
        return cls(metadata.overflowed.T, np.where(matters[:, None], metadata.last_step, 0), metadata.rotated)


def part_dims(spec: Spec) -> tuple[int, ...]:
    """The width of each of `Contents.parts`."""
    return (spec.head_dim,) if spec.values_in_keys else (spec.head_dim, spec.value_dim)


def download(spec: Spec, state: State, order: TokenOrder) -> Contents:
    """The live tokens, in the dtype of storage."""
    shape = (order.num_tokens, spec.num_kv_heads)
    dtype = quantize.storage_dtype(spec.dtype, spec.quantize)
    empty = [
        (np.empty((*shape, dim), dtype), np.empty((*shape, 1), np.float32) if spec.quantize else None)
        for dim in part_dims(spec)
    ]
    parts: list[Encoded] = [Encoded._make(part) for part in empty]
    stored, table = jax.tree.map(jnp.asarray, (state.storage, state.metadata.table))
    for start, tokens in _batches(spec, order):
        batch = _gather(spec, stored, table, jax.tree.map(np.int32, tokens))
        for whole, some in zip(jax.tree.leaves(parts), jax.tree.leaves(batch), strict=True):
            bits = checks.on_host(some)[: len(whole) - start, :: spec.head_copies]
            whole[start : start + len(some)] = bits.view(whole.dtype)
    if state.key_offsets is None:
        return Contents(parts, None)
    offsets = checks.on_host(state.key_offsets).swapaxes(0, 1)[:, :, :: spec.head_copies, : spec.head_dim]
    return Contents(parts, np.where((order.lengths > 0)[..., None, None], offsets, 0))


def upload(
    spec: Spec,
    order: TokenOrder,
    notes: RowNotes,
    source_spec: Spec,
    source_order: TokenOrder,
    source: Contents,
) -> State:
    """A new state that holds the tokens of `order`, which are picked from the `source`."""
    stored = programs.allocate(spec, len(notes.rotated)).storage
    metadata = _metadata(spec, order, notes)
    offsets = source.key_offsets
    converts = source_spec.quantize != spec.quantize or (
        source_spec.dtype != spec.dtype and not spec.quantize
    )
    if converts:
        offsets = _new_offsets(spec, order, source_spec, source_order, source) if spec.quantize else None
    for start, tokens in _batches(spec, order):
        indices = source_order.indices(tokens)
        rows = (tokens.layers, tokens.rows)
        parts = jax.tree.map(functools.partial(np.take, indices=indices, axis=0), source.parts)
        conversion = None
        if converts:
            conversion = jax.tree.map(operator.itemgetter(rows), (source.key_offsets, offsets))
        batch = jax.tree.map(lambda array: array.repeat(spec.head_copies, axis=1), (parts, conversion))
        real = np.arange(start, start + len(tokens.rows)) < order.num_tokens
        where = metadata.table, jax.tree.map(np.int32, tokens), real
        # Waiting keeps the batches from piling up in the device's queue.
        stored = jax.block_until_ready(_scatter(spec, source_spec.dtype, stored, where, *batch))
    if offsets is None:
        return State(stored, metadata)
    padding = [(0, 0)] * 3 + [(0, spec.padded(spec.head_dim) - spec.head_dim)]
    offsets = np.pad(offsets.swapaxes(0, 1).repeat(spec.head_copies, 2), padding)
    layout = sharding.to_shardings(spec.mesh, placement.partition(spec).key_offsets)
    return State(stored, metadata, jax.device_put(offsets, layout))


def _new_offsets(
    spec: Spec, order: TokenOrder, source_spec: Spec, source_order: TokenOrder, source: Contents
) -> np.ndarray:
    """`Contents.key_offsets` for a conversion: each row's first live key, as an append would set it."""
    layers, rows = live = np.nonzero(order.lengths > order.oldest)
    indices = source_order.indices(Tokens(layers, rows, order.oldest[live]))
    part = jax.tree.map(operator.itemgetter(indices), source.parts[0])
    old = source.key_offsets
    keys = quantize.decode(part, source_spec.dtype, jax.tree.map(operator.itemgetter(live), old))
    offsets = np.zeros((*order.lengths.shape, spec.num_kv_heads, spec.head_dim), np.float32)
    offsets[live] = entries.as_offsets(spec, keys.astype(spec.dtype))[..., : spec.head_dim]
    return offsets


def _batches(spec: Spec, order: TokenOrder) -> Iterator[tuple[int, Tokens]]:
    """Each batch's first index and its tokens. The last token is repeated to fill the last batch."""
    most = max(_BATCH_BYTES // (spec.planes * spec.stored_heads * spec.stored_dim * spec.dtype.itemsize), 1)
    size = min(most, 2 ** math.ceil(math.log2(max(order.num_tokens, _FEWEST_TOKENS))))
    for start in range(0, order.num_tokens, size):
        yield start, order.tokens(np.minimum(np.arange(start, start + size), order.num_tokens - 1))


def _metadata(spec: Spec, order: TokenOrder, notes: RowNotes) -> CacheMetadata:
    pool = jax.device_get(_pool_of(order.table(spec.pages_a_row), spec.num_pages)) if spec.page_size else None
    oldest = order.oldest.T.astype(np.int32) if spec.ring else None
    lengths = order.lengths.T.astype(np.int32)
    metadata = CacheMetadata._make(
        (lengths, notes.overflowed.T, oldest, pool, notes.last_step, notes.rotated)
    )
    layout = sharding.to_shardings(spec.mesh, placement.partition(spec).metadata)
    return jax.device_put(metadata, layout)


@functools.partial(jax.jit, static_argnums=0)
def _gather(spec: Spec, stored: Encoded, table: Array | None, tokens: Tokens) -> list[Encoded]:
    """The parts, as unsigned integers: adding up the devices' shares would change a float's -0 or NaN."""

    def on_shard(stored: Encoded, table: Array | None, tokens: Tokens) -> list[Encoded]:
        places, here = _local_places(spec, stored, table, tokens)

        def from_all_devices(array: Array) -> Array:
            bits = lax.bitcast_convert_type(array, np.dtype(f"u{array.dtype.itemsize}"))
            return lax.psum(jnp.where(here[:, None, None], bits, 0), _row_axes(spec))

        found = storage.gather(spec, stored, jnp.asarray(tokens.layers), places)
        return jax.tree.map(from_all_devices, entries.parts_of(spec, found))

    inputs = placement.partition(spec).storage, P(), P()
    return sharding.on_each_shard(spec.mesh, on_shard, inputs, P(None, spec.mesh_axes(2)))(
        stored, table, tokens
    )


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _scatter(
    spec: Spec,
    dtype: np.dtype,
    stored: Encoded,
    where: _Destination,
    parts: list[Encoded],
    conversion: _Conversion | None,
) -> Encoded:
    """Stores the parts, which came from a cache of `dtype`. A `conversion` encodes them afresh."""

    def on_shard(
        stored: Encoded, where: _Destination, parts: list[Encoded], conversion: _Conversion | None
    ) -> Encoded:
        table, tokens, real = where
        if conversion is not None:
            parts = [
                quantize.encode(quantize.decode(part, dtype, old).astype(spec.dtype), spec.quantize, new)
                for part, (old, new) in zip(parts, [conversion, (None, None)], strict=False)
            ]
        places, here = _local_places(spec, stored, table, tokens)
        new = entries.assemble(spec, parts)
        return storage.scatter(stored, jnp.asarray(tokens.layers), places, new, real & here)

    layout = placement.partition(spec).storage
    inputs = layout, P(), *jax.tree.map(lambda _: P(None, spec.mesh_axes(2)), (parts, conversion))
    return sharding.on_each_shard(spec.mesh, on_shard, inputs, layout)(stored, where, parts, conversion)


def _local_places(spec: Spec, stored: Encoded, table: Array | None, tokens: Tokens) -> tuple[Places, Array]:
    """Where the tokens lie in this device's part of storage, and which of them it has."""
    rows = jnp.asarray(tokens.rows)
    count = len(stored.data)
    if _row_axes(spec):
        rows -= lax.axis_index(_row_axes(spec)) * count
    places = addressing.locate(table, rows, jnp.asarray(tokens.positions), spec.slots)
    return places, (places.pages >= 0) & (places.pages < count)


def _row_axes(spec: Spec) -> tuple[str, ...]:
    return axis_names(placement.stored_rows(spec))
