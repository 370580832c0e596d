"""Copying live tokens between a cache and the host, a few megabytes at a time.

On the host, tokens are the *parts* that `quantize.py` describes: keys and values `[tokens, K, dim]` in a
`TokenOrder`, with no padding and no copies of heads.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax

from jax_kv import checks, sharding
from jax_kv.cache import pages, programs, quantize, storage
from jax_kv.cache.pages import Places
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import NumberFormat, Spec
from jax_kv.cache.state import CacheMetadata, LastStep, State
from jax_kv.cache.token_order import TokenOrder, Tokens

_BATCH_BYTES = 4 << 20
_FEWEST_TOKENS = 256  # In a batch, so that small caches of one kind share a compilation.

_pool_of = jax.jit(pages.pool_of, static_argnums=1)


class Snapshot(NamedTuple):
    """A cache on the host, with nothing that depends on its layout or that no later call could see."""

    spec: Spec
    order: TokenOrder
    parts: list[Encoded]
    overflowed: np.ndarray  # bool [L, B]
    last_step: np.ndarray  # int32 [B, fields]; 0 in a row whose record no call would read
    rotated: np.ndarray  # bool [B]


def download(spec: Spec, state: State) -> Snapshot:
    metadata = jax.tree.map(checks.on_host, state.metadata)
    order = TokenOrder.of(spec, metadata)
    shape = (order.num_tokens, spec.num_kv_heads)

    def allocate_part(dim: int) -> Encoded:
        data = np.empty((*shape, dim), spec.number_format.storage_dtype)
        return Encoded._make([data, np.empty((*shape, 1), np.float32) if spec.quantize else None, None])

    parts = [allocate_part(dim) for dim in spec.part_dims]
    stored, table = jax.tree.map(jnp.asarray, (state.storage, state.metadata.table))
    for start, tokens in _cut_batches(spec, order):
        batch = _gather(spec, stored, table, jax.tree.map(np.int32, tokens))
        for whole, some in zip(jax.tree.leaves(parts), jax.tree.leaves(batch), strict=True):
            bits = checks.on_host(some)[: len(whole) - start, :: spec.head_copies]
            whole[start : start + len(some)] = bits.view(whole.dtype)
    parts[0] = quantize.download_rows(spec, stored, parts[0])
    matters = LastStep.of(metadata.last_step).matters(metadata.lengths)
    last_step = np.where(matters[:, None], metadata.last_step, 0)
    return Snapshot(spec, order, parts, metadata.overflowed.T, last_step, metadata.rotated)


def upload(spec: Spec, order: TokenOrder, saved: Snapshot) -> State:
    """A new state that holds the tokens of `order`, which are some or all of the `saved` ones."""
    stored = programs.allocate(spec, len(saved.rotated)).storage
    metadata = _upload_metadata(spec, order, saved)
    source = saved.spec.number_format
    if spec.quantize and spec.quantize == source.quantize:
        source = spec.number_format  # The codes are kept, whatever dtype they are to be read in.
    if spec.quantize:
        stored = _begin_rows(spec, source, stored, _find_first_keys(order, saved))
    for start, tokens in _cut_batches(spec, order):
        take = functools.partial(np.take, indices=saved.order.indices_of(tokens), axis=0)
        parts = [part.map_tokens(take) for part in saved.parts]
        keys = parts[0]
        parts[0] = keys.tokens if source == spec.number_format else keys.narrow(tokens.layers, tokens.rows)
        parts = jax.tree.map(lambda array: array.repeat(spec.head_copies, axis=1), parts)
        real = np.arange(start, start + len(tokens.rows)) < order.num_tokens
        stored = _scatter(spec, source, stored, metadata.table, jax.tree.map(np.int32, tokens), real, parts)
        jax.block_until_ready(stored)  # Or the batches would pile up in the device's queue.
    return State(stored, metadata)


def _find_first_keys(order: TokenOrder, saved: Snapshot) -> Encoded:
    """`[B, L, K, D]`: each row's first key among the tokens of `order`, or zeros if it has none."""
    layers, rows = np.nonzero(order.lengths > order.oldest)
    indices = saved.order.indices_of(Tokens(layers, rows, order.oldest[layers, rows]))

    def pick(tokens: np.ndarray) -> np.ndarray:
        first = np.zeros((*order.lengths.T.shape, *tokens.shape[1:]), tokens.dtype)
        first[rows, layers] = tokens[indices]
        return first

    return saved.parts[0].map_tokens(pick)


def _cut_batches(spec: Spec, order: TokenOrder) -> Iterator[tuple[int, Tokens]]:
    """Each batch's first index and its tokens. The last token is repeated to fill the last batch."""
    token_bytes = spec.planes * spec.stored_heads * spec.stored_dim * spec.dtype.itemsize
    enough = 2 ** math.ceil(math.log2(max(order.num_tokens, _FEWEST_TOKENS)))
    size = min(max(_BATCH_BYTES // token_bytes, 1), enough)
    for start in range(0, order.num_tokens, size):
        yield start, order.tokens_at(np.minimum(np.arange(start, start + size), order.num_tokens - 1))


def _upload_metadata(spec: Spec, order: TokenOrder, saved: Snapshot) -> CacheMetadata:
    pool = None
    if spec.page_size:
        pool = jax.device_get(_pool_of(order.to_table(spec.pages_a_row), spec.num_pages))
    oldest = order.oldest.T.astype(np.int32) if spec.ring else None
    lengths = order.lengths.T.astype(np.int32)
    metadata = CacheMetadata._make(
        (lengths, saved.overflowed.T, oldest, pool, saved.last_step, saved.rotated)
    )
    return jax.device_put(metadata, sharding.to_shardings(spec.mesh, State.partition(spec).metadata))


@functools.partial(jax.jit, static_argnums=0)
def _gather(spec: Spec, stored: Encoded, table: Array | None, tokens: Tokens) -> list[Encoded]:
    """The parts, as unsigned integers: adding up the devices' shares would change a float's -0 or NaN."""

    def on_shard(stored: Encoded, table: Array | None, tokens: Tokens) -> list[Encoded]:
        _, places, here = _locate_on_device(spec, stored, table, tokens)

        def sum_over_devices(array: Array) -> Array:
            bits = lax.bitcast_convert_type(array, np.dtype(f"u{array.dtype.itemsize}"))
            return lax.psum(
                jnp.where(here[:, None, None], bits, 0), sharding.axis_names(spec.stored_row_axes)
            )

        entries = storage.gather(spec, stored.tokens, jnp.asarray(tokens.layers), places)
        return jax.tree.map(sum_over_devices, quantize.split_entries(spec, entries))

    inputs = Encoded.partition(spec), P(), P()
    by_head = P(None, spec.mesh_axes(2))
    return sharding.on_each_shard(spec.mesh, on_shard, inputs, by_head)(stored, table, tokens)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _begin_rows(spec: Spec, source: NumberFormat, stored: Encoded, first_keys: Encoded) -> Encoded:
    def begin(stored: Encoded, first_keys: Encoded) -> Encoded:
        rows = jnp.arange(len(first_keys.data), dtype=jnp.int32)
        return quantize.begin_rows(spec, source, stored, rows, first_keys)

    return sharding.partition_on(spec.mesh, begin, Encoded.partition(spec))(stored, first_keys)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _scatter(
    spec: Spec,
    source: NumberFormat,
    stored: Encoded,
    table: Array | None,
    tokens: Tokens,
    real: Array,
    parts: list[Encoded],
) -> Encoded:
    """Converts the parts from the `source` format, and stores those that are `real` rather than filler."""

    def on_shard(
        stored: Encoded, table: Array | None, tokens: Tokens, real: Array, parts: list[Encoded]
    ) -> Encoded:
        rows, places, here = _locate_on_device(spec, stored, table, tokens)
        layers = jnp.asarray(tokens.layers)
        entries = quantize.convert(spec, source, parts, stored.narrow(layers, jnp.where(here, rows, 0)))
        return storage.scatter(stored, layers, places, entries, real & here)

    layout = Encoded.partition(spec)
    inputs = layout, P(), P(), P(), P(None, spec.mesh_axes(2))
    return sharding.on_each_shard(spec.mesh, on_shard, inputs, layout)(stored, table, tokens, real, parts)


def _locate_on_device(
    spec: Spec, stored: Encoded, table: Array | None, tokens: Tokens
) -> tuple[Array, Places, Array]:
    """The tokens' rows and places in this device's part of storage, and which of the tokens it has."""
    rows = jnp.asarray(tokens.rows)
    count = len(stored.data)
    if spec.stored_row_axes:
        rows -= lax.axis_index(spec.stored_row_axes) * count
    places = pages.locate(table, rows, jnp.asarray(tokens.positions), spec.slots)
    return rows, places, (places.pages >= 0) & (places.pages < count)
