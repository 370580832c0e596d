"""A *chunk* is the new tokens of one call: which are real, their rows, and which tokens each may see.

A chunk is *padded*, `[B, T]` with a line for each row of the cache, or *packed*, `[1, N]` with the rows end
to end.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_kv import checks
from jax_kv.cache import ragged


class Packing(NamedTuple):
    """Row `b` has `counts[b]` tokens from `starts[b]` on. The runs are in order and in range."""

    starts: Array  # int32 [B]
    counts: Array  # int32 [B]
    valid: Array  # bool [B]: the row's offsets made sense

    @classmethod
    def create(cls, name: str, offsets: checks.Values, batch: int, total: int) -> "Packing":
        """From flash-attn's `cu_seqlens`, int `[B + 1]`.

        Traced offsets cannot raise. They are cumulative, so every row from the first bad offset on is marked
        invalid, and the first invalid row gets all the tokens that are left.
        """
        offsets = checks.integers(name, offsets, (batch + 1,))
        known = checks.concrete(offsets)
        if known is not None:
            if len(known) < 2 or known[0] or (np.diff(known) < 0).any() or known[-1] > total:
                raise ValueError(
                    f"{name} must start at 0, never fall, and end at or before the {total} packed tokens. "
                    f"Got {np.array2string(known, threshold=12)}."
                )
            return cls._make((known[:-1], np.diff(known), np.ones(len(known) - 1, bool)))
        bad = (offsets[0] != 0) | (offsets[1:] < offsets[:-1]) | (offsets[1:] > total)
        valid = jnp.cumsum(bad, dtype=jnp.int32) == 0
        ends = jnp.where(valid, offsets[1:], total)
        starts = jnp.pad(ends[:-1], (1, 0))
        return cls(starts, ends - starts, valid)

    def owners(self, total: int) -> ragged.Owners:
        """The row of each of the `total` packed tokens, and its rank in that row."""
        return ragged.owners(jnp.asarray(self.starts), jnp.asarray(self.counts), total)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chunk:
    """A call's new tokens, without their vectors. "Like the tokens" means `[B, T]`, or `[1, N]` if packed.

    Each field has the cache's rows as its first axis.
    """

    batch: int = dataclasses.field(metadata={"static": True})  # B
    tokens: int = dataclasses.field(metadata={"static": True})  # T or N
    mask: Array | None = None  # [B, T], in the dtype that it came in
    chunk_mask: Array | None = None  # bool [B, T, T]
    segment_ids: Array | None = None  # int [B, T]
    packing: Packing | None = None

    @classmethod
    def create(
        cls,
        shape: tuple[int, ...],
        cache_rows: int | None,
        *,
        mask: ArrayLike | None = None,
        chunk_mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        cu_seqlens: checks.Values | None = None,
    ) -> "Chunk":
        """From a caller's arguments, for inputs `[B, T, ...]`. Without a cache, `cache_rows` is None."""
        batch, tokens = shape[:2]
        if segment_ids is not None and cache_rows is not None:
            raise ValueError(
                "segment_ids packs sequences for training, so it needs cache=None. With a cache, give each "
                "sequence a row, and pack them with cu_seqlens."
            )
        if cu_seqlens is not None:
            if cache_rows is None:
                raise ValueError(
                    "cu_seqlens assigns tokens to a cache's rows. With cache=None, use segment_ids."
                )
            if mask is not None or chunk_mask is not None:
                raise ValueError(
                    f"cu_seqlens cannot be combined with {'mask' if chunk_mask is None else 'chunk_mask'}, "
                    "which describes a padded batch."
                )
            if batch != 1:
                raise ValueError(
                    f"With cu_seqlens the inputs must be packed as [1, N, ...], got {list(shape)}."
                )
            packing = Packing.create("cu_seqlens", cu_seqlens, cache_rows, tokens)
            return cls(cache_rows, tokens, packing=packing)
        if cache_rows not in (None, batch):
            raise ValueError(
                f"The inputs have {batch} rows, but the cache has {cache_rows}. Make it with that "
                "batch_size, or pass cu_seqlens if the inputs are packed."
            )
        square = batch, tokens, tokens
        return cls(
            batch,
            tokens,
            None if mask is None else checks.mask(mask, batch, tokens),
            None if chunk_mask is None else checks.array("chunk_mask", chunk_mask, "bool", square),
            None if segment_ids is None else _check_segment_ids(segment_ids, batch, tokens),
        )

    def of_rows(self, rows: Array) -> "Chunk":
        """The chunk of these rows alone. In a packed chunk, the other rows' tokens become padding."""
        return dataclasses.replace(jax.tree.map(lambda array: array[rows], self), batch=len(rows))

    @property
    def real(self) -> Array:
        """bool, like the tokens: True where a token is not padding."""
        if self.packing is not None:
            return self.ranks >= 0
        if self.mask is None:
            return jnp.ones((self.batch, self.tokens), bool)
        return jnp.asarray(self.mask, bool)

    @property
    def counts(self) -> Array:
        """int32 `[B]`: each row's real tokens. A row with bad offsets counts 1, so that it is flagged."""
        if self.packing is not None:
            return jnp.where(self.packing.valid, self.packing.counts, 1)
        return self.real.sum(1, dtype=jnp.int32)

    @property
    def valid(self) -> Array:
        """bool `[B]`: the rows whose mask or offsets are valid. Under `jit` a bad one raises no error."""
        if self.packing is not None:
            return self.packing.valid
        return jnp.ones(self.batch, bool) if self.mask is None else checks.valid_mask_rows(self.mask)

    @property
    def ranks(self) -> Array:
        """int32, like the tokens: the number of real tokens before each in its row, and -1 at padding."""
        if self.packing is not None:
            return self.packing.owners(self.tokens).ranks[None]
        real = self.real
        return jnp.where(real, jnp.cumsum(real, axis=1, dtype=jnp.int32) - 1, -1)

    @property
    def scattered(self) -> bool:
        """Whether padding may lie before or among a row's real tokens."""
        return self.mask is not None and self.tokens > 1

    def broadcast_to_tokens(self, per_row: Array) -> Array:
        """An array `[B, ...]`, reshaped or gathered so that it broadcasts to the tokens."""
        if self.packing is None:
            return per_row[:, None]
        return per_row[self.packing.owners(self.tokens).rows][None]

    def row_max(self, values: Array) -> Array:
        """int32 `[B]`: the largest of int32 `values`, like the tokens, among each row's real tokens."""
        values = jnp.where(self.real, values, -checks.INT32_MAX)
        if self.packing is None:
            return values.max(1)
        return jax.ops.segment_max(values[0], self.packing.owners(self.tokens).rows, self.batch)

    def last_real(self, array: Array) -> Array:
        """`[B, 1, F]` from `[B, T, F]` or `[1, N, F]`: each row's last real token, or else zeros."""
        if self.packing is not None:
            ends = jnp.asarray(self.packing.starts) + self.packing.counts
            last = jnp.take(array[0], ends - 1, axis=0, mode="clip")
            return jnp.where(self.counts[:, None] > 0, last, 0)[:, None]
        columns = jnp.arange(self.tokens, dtype=jnp.int32)[None]
        is_last = columns == self.row_max(columns)[:, None]
        return jnp.where(is_last[..., None], array, 0).sum(axis=1, keepdims=True)

    def move_padding_last(self, array: Array) -> Array:
        """An array `[B, T, ...]`, with each row's real tokens moved in front of its padding."""
        if not self.scattered:
            return array
        columns = jnp.broadcast_to(jnp.arange(self.tokens, dtype=jnp.int32), (self.batch, self.tokens))
        by_rank = columns.at[jnp.arange(self.batch)[:, None], self.ranks]
        return _gather_tokens(array, by_rank.set(columns, mode="drop", wrap_negative_indices=False))

    def restore_token_order(self, array: Array) -> Array:
        """Undoes `move_padding_last`. What lands at padding is arbitrary."""
        return _gather_tokens(array, self.ranks) if self.scattered else array

    @property
    def depths(self) -> Array:
        """int32, like the tokens: how far after its row's stored tokens each real token stands.

        That is its rank in its sequence or segment, or its depth if the `chunk_mask` describes trees.
        """
        real = self.real
        ids = self.segment_ids
        if self.chunk_mask is not None:
            together = real[:, :, None] & real[:, None]
            if ids is not None:
                together &= ids[:, :, None] == ids[:, None]
            earlier = jnp.tril(together, -1)
            seen = earlier & self.chunk_mask
            # A mask that is no tree, such as a band, only hides keys. Its tokens keep their order.
            in_order = (together & _breaks_tree(seen)[:, None]).any(2)
            return jnp.where(in_order[..., None], earlier, seen).sum(2, dtype=jnp.int32)
        if ids is not None:
            # On explicit mesh axes vmap needs both sharded alike, so each takes on the other's sharding.
            real_ids = jnp.where(real, ids, 0)
            real &= jnp.equal(ids, ids)
            return jax.vmap(lambda ids, real: ragged.counter_of_earlier_equals(ids)(real))(real_ids, real)
        return self.ranks

    def positions(self, lengths: Array | None) -> Array:
        """int32, like the tokens: their positions in rows that hold `lengths` tokens; 0 at padding."""
        positions = self.depths if lengths is None else self.broadcast_to_tokens(lengths) + self.depths
        return jnp.where(self.real, positions, 0)


def _gather_tokens(array: Array, order: Array) -> Array:
    """The tokens of `array` `[B, T, ...]`, gathered by `order` `[B, T]`. A negative index reads token 0."""
    # The barriers make a CPU copy whole tokens, where a fused gather would go number by number.
    tokens = lax.optimization_barrier(array.reshape(*order.shape, -1))
    tokens = jnp.take_along_axis(tokens, order[..., None].clip(0), axis=1, mode="clip")
    return lax.optimization_barrier(tokens).reshape(array.shape)


def _breaks_tree(seen: Array) -> Array:
    """bool `[B, T]`, from the earlier tokens that each token sees, bool `[B, T, T]`.

    In a tree, the last of those is the token's parent, and the others are exactly what the parent sees.
    """
    columns = jnp.arange(seen.shape[2], dtype=jnp.int32)[None, None]
    parents = jnp.where(seen, columns, 0).max(2, keepdims=True, initial=0)
    inherited = jnp.take_along_axis(seen, parents, axis=1, mode="clip")
    return ((seen != inherited) & (columns != parents)).any(2)


def _check_segment_ids(segment_ids: ArrayLike, batch: int, tokens: int) -> Array:
    ids = checks.array("segment_ids", segment_ids, "int", (batch, tokens))
    if isinstance(ids, np.ndarray):  # Numbered afresh, as JAX would cut 64 bits to 32 and so join segments.
        ids = np.unique(ids, return_inverse=True)[1].reshape(ids.shape).astype(np.int32)
    return ids
