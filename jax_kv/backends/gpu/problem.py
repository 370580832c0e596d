"""One call of attention as the kernels are given it and as they return it."""

import dataclasses
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array

from jax_kv.attention.scoring import Scoring
from jax_kv.attention.visibility import Visibility
from jax_kv.backends.gpu.tiles import count_short_tokens
from jax_kv.backends.gpu.warp.kernel import Ref, declare_output
from jax_kv.backends.gpu.warp.lanes import Lanes
from jax_kv.cache.ragged import Owners
from jax_kv.cache.spec import round_up
from jax_kv.cache.storage import Store
from jax_kv.rope import Rotation


class Problem(NamedTuple):
    """The operands of a call.

    To save launches, they may be less prepared than `Backend.attend`'s. `visibility.end` and
    `store.key_offsets` may have an axis of layers, as in a cache. If `visibility.query_counts` is None,
    `mask` says which queries are real. Real queries need not come first. The slopes may broadcast.
    """

    query: Array  # [B, T, H, D], or [1, N, H, D] if the rows are packed
    store: Store
    visibility: Visibility
    scoring: Scoring
    new: Store | None = None  # Up to 16 keys a row that follow `end` and are still to be stored.
    mask: Array | None = None  # [B, T], for at most 16 tokens: marks the real queries and `new` keys
    ranks: Array | None = None  # int32 [B, T]: the real tokens before each token, or -1 at padding
    sinks: Array | None = None  # [H], or a scalar
    owners: Owners | None = None  # For packed rows: each token's row, and its rank there.
    # RoPE that is still to be applied to the queries, and to the `new` keys if they are the caller's array.
    rotation: Rotation | None = None

    @property
    def is_packed(self) -> bool:
        return self.visibility.packed_at is not None

    @property
    def rows(self) -> int:
        return self.visibility.end.shape[0]

    @property
    def tokens(self) -> int:
        """Of a row. For packed rows, the most that a short one has."""
        return count_short_tokens(self.query, self.store) if self.is_packed else self.query.shape[1]

    @property
    def out_dim(self) -> int:
        return round_up(self.store.value_dim(self.query.shape[-1]), 8)

    @property
    def heads_a_group(self) -> int:
        return self.query.shape[2] // self.store.num_kv_heads

    @property
    def queries_a_group(self) -> int:
        return self.tokens * self.heads_a_group

    @property
    def groups(self) -> int:
        return self.rows * self.store.num_kv_heads

    def measure_partial(self, query_count: Array) -> Array | int:
        """The queries that a partial has room for, in a row with this many."""
        if not self.is_packed:
            return self.queries_a_group
        return jnp.maximum(query_count, self.tokens) * self.heads_a_group


class Results(NamedTuple):
    """Padding has 0. A real query has NaN if its row was refused, which a query count of 0 shows."""

    out: Array  # [B, T, H, out_dim]
    lse: Array  # float32 [B, H, T]; -inf where no key was seen


def declare_results(problem: Problem) -> Results:
    batch, tokens, heads, _ = problem.query.shape
    out = declare_output((batch, tokens, heads, problem.out_dim), problem.query.dtype)
    return Results(out, declare_output((batch, heads, tokens), jnp.float32))


class Partials(NamedTuple):
    """Each group's result over each split of its keys. A group's partials lie one after another."""

    out: Array  # float32 [queries of all partials, out_dim]
    lse: Array  # float32 [queries of all partials]
    # int32 [groups, 2]: where each group's first and last partials begin, or `FINISHED`. What lies in no
    # group's span is unwritten.
    spans: Array


FINISHED = 0, -1  # The span of a group that was not split, and whose `Results` are written already.


def declare_partials(problem: Problem, queries: int) -> Partials:
    return Partials(
        declare_output((queries, problem.out_dim), jnp.float32),
        declare_output((queries,), jnp.float32),
        declare_output((problem.groups, 2), jnp.int32),
    )


class StoreArrays(NamedTuple):
    """The arrays of a `Store` that an append writes."""

    keys: Array
    scales: Array | None
    values: Array | None  # None if they are in `keys`.


def detach_arrays(store: Store) -> tuple[Store, StoreArrays]:
    """Parts a store into a launch's `inputs` and `updated`. The first is of no use until `attach_arrays`."""
    absent = cast(Array, None)
    arrays = StoreArrays(store.keys, store.scales, store.values if store.slot_major else None)
    return dataclasses.replace(store, keys=absent, values=absent, scales=None), arrays


def attach_arrays(store: Store, arrays: StoreArrays) -> Store:
    values = arrays.keys if arrays.values is None else arrays.values
    return dataclasses.replace(store, keys=arrays.keys, values=values, scales=arrays.scales)


class RowMask(NamedTuple):
    """One row of a padding mask of at most 16 tokens."""

    marks: Array  # Bit `t` is set if token `t` is real.
    total: Array  # The number of real tokens.
    valid: Array  # Whether the row of the mask holds only 0 and 1.


def read_mask(lanes: Lanes, mask: Ref, row: Array) -> RowMask:
    tokens = mask.shape[1]
    marks = row * 0
    count = row * 0
    valid = row >= 0
    entries = [lanes.gather(mask, row * tokens + token) for token in range(tokens)]
    for token, entry in enumerate(entries):
        entry = entry.astype(jnp.float32 if jnp.issubdtype(mask.dtype, jnp.floating) else jnp.int32)
        real = (entry != 0).astype(jnp.int32)
        marks = marks + real * (1 << token)
        count = count + real
        valid = valid & ((entry == 0) | (entry == 1))
    return RowMask(marks, count, valid)


def find_real_token(marks: Array | None, nth: Array, tokens: int) -> Array:
    """The index of a row's `nth` real token."""
    if marks is None:
        return nth
    index = nth * 0
    count = jnp.int32(0)
    for token in range(tokens - 1):
        count += marks >> token & 1
        index += (count <= nth).astype(jnp.int32)
    return index
