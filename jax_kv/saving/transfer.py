"""Copying live tokens between a cache and the host, a few megabytes at a time.

On the host they are *parts*, as in `entries`: keys and values `[tokens, K, dim]` in a `TokenOrder`.
"""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax

from jax_kv import checks
from jax_kv.cache import addressing, entries, formats, pages, placement, programs, storage
from jax_kv.cache.addressing import Places
from jax_kv.cache.formats import Encoded
from jax_kv.cache.spec import Spec, axis_names
from jax_kv.cache.state import CacheMetadata, State
from jax_kv.saving.token_order import TokenOrder, Tokens

_BATCH_BYTES = 4 << 20
_FEWEST_TOKENS = 256  # Small caches of one kind share a compilation.

_pool_of = jax.jit(pages.pool_of, static_argnums=1)


def part_dims(spec: Spec) -> tuple[int, ...]:
    return (spec.head_dim,) if spec.values_in_keys else (spec.head_dim, spec.value_dim)


def download(spec: Spec, state: State, order: TokenOrder) -> list[Encoded]:
    """The parts of the live tokens, in the dtype of storage."""
    shape, dtype = (order.num_tokens, spec.num_kv_heads), formats.storage_dtype(spec.dtype, spec.quantize)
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
    return parts


def upload(
    spec: Spec,
    order: TokenOrder,
    overflowed: np.ndarray,
    source_spec: Spec,
    source_order: TokenOrder,
    parts: list[Encoded],
) -> State:
    """A new state that holds the tokens of `order`, which are picked from the source's `parts`."""
    stored, metadata = (
        programs.allocate(spec, overflowed.shape[1]).storage,
        _metadata(spec, order, overflowed),
    )
    for start, tokens in _batches(spec, order):
        batch = jax.tree.map(functools.partial(np.take, indices=source_order.indices(tokens), axis=0), parts)
        batch = jax.tree.map(lambda part: part.repeat(spec.head_copies, axis=1), batch)
        real = np.arange(start, start + len(tokens.rows)) < order.num_tokens
        arguments = metadata.table, jax.tree.map(np.int32, tokens), real, batch
        # Waiting keeps the batches from piling up in the device's queue.
        stored = jax.block_until_ready(
            _scatter(spec, source_spec.dtype, source_spec.quantize, stored, *arguments)
        )
    return State(stored, metadata)


def _batches(spec: Spec, order: TokenOrder) -> Iterator[tuple[int, Tokens]]:
    """Each batch's first index and its tokens. The last token is repeated to fill the last batch."""
    most = max(_BATCH_BYTES // (spec.planes * spec.stored_heads * spec.stored_dim * spec.dtype.itemsize), 1)
    size = min(most, 2 ** math.ceil(math.log2(max(order.num_tokens, _FEWEST_TOKENS))))
    for start in range(0, order.num_tokens, size):
        yield start, order.tokens(np.minimum(np.arange(start, start + size), order.num_tokens - 1))


def _metadata(spec: Spec, order: TokenOrder, overflowed: np.ndarray) -> CacheMetadata:
    pool = jax.device_get(_pool_of(order.table(spec.pages_a_row), spec.num_pages)) if spec.page_size else None
    oldest = order.oldest.astype(np.int32) if spec.ring else None
    metadata = CacheMetadata._make((order.lengths.astype(np.int32), overflowed, oldest, pool))
    layout = spec.sharding and placement.shardings(spec, placement.partition(spec).metadata)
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
    return placement.on_each_shard(spec, on_shard, inputs, P(None, spec.mesh_axes(2)))(stored, table, tokens)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def _scatter(
    spec: Spec,
    dtype: np.dtype,
    quantize: formats.Quantize | None,
    stored: Encoded,
    table: Array | None,
    tokens: Tokens,
    real: Array,
    parts: list[Encoded],
) -> Encoded:
    """`dtype` and `quantize` are the number format of the parts."""

    def on_shard(stored: Encoded, where: tuple[Array | None, Tokens, Array], parts: list[Encoded]) -> Encoded:
        table, tokens, real = where
        if quantize != spec.quantize or (dtype != spec.dtype and not quantize):
            vectors = [formats.decode(part, dtype).astype(spec.dtype) for part in parts]
            parts = [formats.encode(each, spec.quantize) for each in vectors]
        places, here = _local_places(spec, stored, table, tokens)
        new = entries.assemble(spec, parts)
        return storage.scatter(stored, jnp.asarray(tokens.layers), places, new, real & here)

    layout = placement.partition(spec).storage
    inputs = layout, P(), jax.tree.map(lambda _: P(None, spec.mesh_axes(2)), parts)
    return placement.on_each_shard(spec, on_shard, inputs, layout)(stored, (table, tokens, real), parts)


def _local_places(spec: Spec, stored: Encoded, table: Array | None, tokens: Tokens) -> tuple[Places, Array]:
    """Where the tokens lie in this device's part of storage, and which of them it has."""
    rows, count = jnp.asarray(tokens.rows), len(stored.data)
    if _row_axes(spec):
        rows -= lax.axis_index(_row_axes(spec)) * count
    places = addressing.locate(table, rows, jnp.asarray(tokens.positions), spec.slots)
    return places, (places.pages >= 0) & (places.pages < count)


def _row_axes(spec: Spec) -> tuple[str, ...]:
    return axis_names(placement.stored_rows(spec))
