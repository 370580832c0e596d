"""Attention within packed sequences on any back end, and its custom derivative."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, P

from jax_kv import checks, derivatives, sharding
from jax_kv.attention.varlen_backward import backward
from jax_kv.backends.base import Backend
from jax_kv.backends.operands import KeyRange, Scoring, Store
from jax_kv.cache import addressing
from jax_kv.cache.chunk import Packing
from jax_kv.sharding import auto_partition, split_of


class Sequences(NamedTuple):
    """Where each sequence's queries and keys lie, and the window that they share."""

    queries: Packing
    keys: Packing
    reach: Array  # int32 [2]: the keys that a query sees before its own position, and after it

    @property
    def valid(self) -> Array:
        return self.queries.valid & self.keys.valid

    def key_range(self, served: Array, start: Array | None) -> KeyRange:
        """What each query sees. Sequences that are not `served` get no queries and no keys."""
        queries, keys = (jnp.where(served, each.counts, 0) for each in (self.queries, self.keys))
        return KeyRange(
            keys if start is None else start + keys,
            queries,
            start,
            window_size=self.reach[:1] + 1,
            ahead=self.reach[1:],
            packed_at=self.queries.starts,
        )


def _blanked(tokens: Array, packing: Packing, served: Array) -> Array:
    """`[1, N, heads, D]`, with 0 at padding and NaN in the sequences that were not `served`."""
    rows, ranks = (each[None, :, None, None] for each in packing.owners(tokens.shape[1]))
    real = ranks >= 0
    return checks.fill_nan(jnp.where(real, tokens, 0), real & ~served[rows])


@functools.partial(jax.jit, static_argnums=0)
def paged_attention(
    backend: Backend, query: Array, store: Store, sequences: Sequences, scoring: Scoring
) -> tuple[Array, Array]:
    """The output `[N, H, D]`, and bool `[B]`: the sequences whose keys all lie on pages that exist."""
    out_split = P(*split_of(query)[1:]), P()
    return auto_partition(functools.partial(_attend_pages, backend), out_split)(
        query, store, sequences, scoring
    )


def _attend_pages(
    backend: Backend, query: Array, store: Store, sequences: Sequences, scoring: Scoring
) -> tuple[Array, Array]:
    assert store.table is not None
    lengths = sequences.keys.counts
    fits = sequences.valid & (lengths <= store.slots_a_row)
    fits &= addressing.pages_exist(store.table, lengths, store.slots, len(store.keys))
    attend = derivatives.refusing(backend.attend, "flash_attn_varlen_func has no gradients with block_table")
    out, _ = attend(
        query, store, sequences.key_range(fits, None), scoring.normalised(len(fits), query.shape[2])
    )
    return _blanked(out, sequences.queries, fits)[0], fits


@functools.partial(jax.jit, static_argnums=0)
def packed_attention(
    backend: Backend, query: Array, store: Store, sequences: Sequences, scoring: Scoring
) -> Array:
    """The output `[N, H, D]`, for a `store` whose one page holds all the keys."""

    def attend(query: Array, store: Store, sequences: Sequences, scoring: Scoring) -> Array:
        scoring = scoring.normalised(len(sequences.valid), query.shape[2])
        # Under `shard_map` a shared operand's gradient is a sum over devices, whose loops differ in length.
        # Marking the operand as varying here keeps that sum outside the loops.
        return _attend(backend, sharding.vary_together(_Operands(query, store, sequences, scoring)))[0]

    return auto_partition(attend, P(*split_of(query)[1:]))(query, store, sequences, scoring)


class _Operands(NamedTuple):
    query: Array
    store: Store
    sequences: Sequences
    scoring: Scoring

    @property
    def key_range(self) -> KeyRange:
        return self.sequences.key_range(self.sequences.valid, self.sequences.keys.starts)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(backend: Backend, operands: _Operands) -> Array:
    query, store, sequences, scoring = operands
    out, _ = backend.attend(query, store, operands.key_range, scoring)
    return _blanked(out, sequences.queries, sequences.valid)


def _attend_and_save(backend: Backend, operands: _Operands) -> tuple[Array, _Operands]:
    # Through the custom rule again, so that a second derivative never differentiates a back end.
    return _attend(backend, operands), operands


def _gradients(backend: Backend, operands: _Operands, d_out: Array) -> tuple[_Operands]:
    query, store, sequences, scoring = operands
    found = backward(query[0], store.keys[0], store.values[0], d_out[0], operands.key_range, scoring)
    valid = sequences.valid
    d_query = _blanked(found.query[None], sequences.queries, valid)
    d_keys, d_values = (_blanked(each[None], sequences.keys, valid) for each in (found.keys, found.values))
    d_scoring = jax.tree.map(lambda each: checks.fill_nan(each, ~valid.all()), found.scoring)
    return (_Operands._make((d_query, Store(d_keys, d_values), None, d_scoring)),)


_attend.defvjp(_attend_and_save, _gradients)
