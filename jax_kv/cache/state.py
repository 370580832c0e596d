"""The arrays of a cache, and how long its rows are. `L` is the number of layers, 1 if they are not stacked.

Without pages, every array has the rows as its first axis, so that indexing each one selects rows.

Each layer has its own length for a row, so "the row's length" is one of three things:

- `lengths_in`: a caller that names a layer gets that layer's.
- `last_stored_lengths`: between steps, it is that of the last layer that stores tokens.
- `infer_lengths`: a caller that says neither gets the length before any step that is under way.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax

from jax_kv import checks
from jax_kv.cache import pages
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.quantize import Encoded
from jax_kv.cache.spec import Spec


class StepShape(NamedTuple):
    """The part of a `LastStep` that is known while tracing."""

    columns: int
    tree: bool

    @classmethod
    def of(cls, spec: Spec, chunk: Chunk) -> "StepShape | None":
        """None if no record is needed: `keep` reads those of masks, and stacked layers those of prompts."""
        has_mask = chunk.mask is not None or chunk.chunk_mask is not None
        if not has_mask and (chunk.tokens == 1 or spec.layers == 1):
            return None
        return cls(chunk.tokens if chunk.packing is None else 0, chunk.chunk_mask is not None)


class LastStep(NamedTuple):
    """What each row remembers of its latest write, so that a later call can tell when it would go wrong.

    The fields are int32 `[B]`, and a cache holds them side by side. Some steps, plain decode among them,
    record nothing and so cost nothing more. A record is stale when its `end` is no layer's length.
    """

    start: Array  # The row's length before the write, in the layer that was written.
    end: Array  # Its length afterwards.
    columns: Array  # The step's `T`, or 0 if the row's last tokens do not stand in a step's columns.
    trailing_real: Array  # How many of those columns follow the row's last padding.
    tree: Array  # 1 if the step had a `chunk_mask`.

    @classmethod
    def of(cls, records: Array) -> "LastStep":
        return cls._make(records[..., nth] for nth in range(len(cls._fields)))

    @classmethod
    def of_write(
        cls, step_shape: StepShape, start: Array, end: Array, trailing_real: Array | int
    ) -> "LastStep":
        """Elementwise, since a GPU kernel calls this too."""
        zero = start * 0
        return cls(start, end, zero + step_shape.columns, zero + trailing_real, zero + int(step_shape.tree))

    def to_array(self) -> Array:
        return jnp.stack(self, axis=-1)

    def is_current(self, lengths: Array) -> Array:
        """bool `[B]`: no later write has gone unrecorded. `lengths` is `[B, L]`."""
        return (self.end > 0) & (lengths == self.end[..., None]).any(-1)

    def matters(self, lengths: Array) -> Array:
        """bool `[B]`: `keep` or `infer_lengths` would act on this record."""
        first_step = (self.start == 0) & (lengths[..., -1] == 0)
        return self.is_current(lengths) & ((self.trailing_real < self.columns) | (self.tree > 0) | first_step)

    def shorten(self, before: Array, longest: Array) -> "LastStep":
        """The records of rows that were cut from the lengths `before` to at most `longest` tokens."""
        longest = jnp.where(self.is_current(before), longest, 0)  # Or an old record could match again.
        return self._replace(
            start=jnp.minimum(self.start, longest),
            end=jnp.minimum(self.end, longest),
            columns=jnp.where(longest < self.end, 0, self.columns),
        )


def count_trailing_real(chunk: Chunk) -> Array:
    """`LastStep.trailing_real`, int32 `[B]`."""
    if chunk.mask is None:
        return jnp.full(chunk.batch, chunk.tokens, jnp.int32)
    following = jnp.arange(chunk.tokens - 1, -1, -1, dtype=jnp.int32)[None]
    return jnp.where(chunk.real, chunk.tokens, following).min(1)


class LayerMetadata(NamedTuple):
    """One layer's part of `CacheMetadata`, with no axis `L`, and the pool."""

    lengths: Array
    overflowed: Array
    oldest: Array | None
    pool: pages.Pool | None


class CacheMetadata(NamedTuple):
    """What each row holds. The layers have their own lengths and flags, and share the pool."""

    lengths: Array  # int32 [B, L]
    # bool [B, L]: set in the layer that refused the row, and in the layers that `resume` is to leave alone.
    overflowed: Array
    oldest: Array | None  # int32 [B, L]: in a ring, the first position that has not been evicted
    pool: pages.Pool | None
    last_step: Array  # int32 [B, fields]: see `LastStep`
    rotated: Array  # bool [B]: a layer's RoPE takes this row's positions from its length

    @property
    def table(self) -> Array | None:
        return None if self.pool is None else self.pool.table

    @property
    def frozen(self) -> Array:
        """bool `[B]`: a row that one layer refused is frozen in all. So is every row of a scrambled pool."""
        frozen = self.overflowed.any(-1)
        return frozen if self.pool is None else frozen | self.pool.scrambled[..., None]

    @property
    def first_live(self) -> Array:
        """int32 `[B, L]`: each row's first position that is still held, which is 0 except in a ring."""
        return jnp.zeros_like(self.lengths) if self.oldest is None else self.oldest

    def flag(self, rows: Array) -> "CacheMetadata":
        """Refuses the marked rows. A frozen row keeps its flags, which tell `resume` which layer refused."""
        return self._replace(overflowed=self.overflowed | (rows & ~self.frozen)[:, None])

    def lengths_in(self, layer: Array) -> Array:
        """int32 `[B]`: each row's length in one layer."""
        return jnp.take(self.lengths, layer, axis=1, mode="clip")

    def last_stored_lengths(self) -> Array:
        """int32 `[B]`: each row's length in the last layer that holds any of its tokens."""
        lengths = self.lengths
        layers = jnp.broadcast_to(jnp.arange(lengths.shape[-1], dtype=jnp.int32), lengths.shape)
        last = jnp.where(lengths > 0, layers, 0).max(-1, keepdims=True)
        return jnp.where(layers == last, lengths, 0).sum(-1, dtype=jnp.int32)

    def infer_lengths(self, chunk: Chunk | None = None) -> Array:
        """int32 `[B]`: a length for each row that holds still while a step runs through the layers.

        That is the last layer's length. Where that layer is empty, either the row's first step has not
        reached it or was refused there, and the length is 0; or the layer never stores, and the last that
        does stands in for it. The `chunk` that is to come helps to tell these apart: within one step, the
        layers that have run hold just its tokens.
        """
        stand_in = self.last_stored_lengths()
        record = LastStep.of(self.last_step)
        first_step = (record.is_current(self.lengths) & (record.start == 0)) | (stand_in == 1)
        if chunk is not None:
            # A caller may give the step's width and leave out its mask.
            same_columns = (record.columns == chunk.tokens) & (chunk.mask is None)
            first_step &= (stand_in == chunk.counts) | same_columns
        refused_there = self.overflowed[..., -1] & ~self.overflowed.all(-1)
        return jnp.where((self.lengths[..., -1] == 0) & (first_step | refused_there), 0, stand_in)

    def of_layer(self, layer: Array | int) -> LayerMetadata:
        lengths, overflowed, oldest = jax.tree.map(
            lambda array: lax.dynamic_index_in_dim(array, layer, axis=1, keepdims=False),
            (self.lengths, self.overflowed, self.oldest),
        )
        return LayerMetadata(lengths, overflowed, oldest, self.pool)

    def with_layer(self, layer: Array, new: LayerMetadata) -> "CacheMetadata":
        """This metadata with one layer and the pool replaced."""
        lengths, overflowed, oldest = jax.tree.map(
            lambda array, part: lax.dynamic_update_index_in_dim(array, part, layer, axis=1),
            (self.lengths, self.overflowed, self.oldest),
            (new.lengths, new.overflowed, new.oldest),
        )
        return self._replace(lengths=lengths, overflowed=overflowed, oldest=oldest, pool=new.pool)


class State(NamedTuple):
    """All the arrays of the layers that one `Spec` describes."""

    # The tokens are [P, planes * L, K, slots, D], where an unpaged row is one page. Pages come first so that
    # a write vmapped over rows happens in place; heads before slots so that a block of keys is contiguous;
    # keys and values share the array so that one launch writes both.
    storage: Encoded
    metadata: CacheMetadata

    @classmethod
    def empty(cls, spec: Spec, batch_size: int) -> "State":
        rows = (batch_size, spec.layers)
        pool = None
        if spec.num_pages:
            table = jnp.full((batch_size, spec.pages_a_row), pages.NO_PAGE, jnp.int32)
            pool = pages.pool_of(table, spec.num_pages)
        metadata = CacheMetadata(
            lengths=jnp.zeros(rows, jnp.int32),
            overflowed=jnp.zeros(rows, bool),
            oldest=jnp.zeros(rows, jnp.int32) if spec.ring else None,
            pool=pool,
            last_step=jnp.zeros((batch_size, len(LastStep._fields)), jnp.int32),
            rotated=jnp.zeros(batch_size, bool),
        )
        return cls(Encoded.zeros(spec, batch_size), metadata)

    @classmethod
    def partition(cls, spec: Spec) -> "State":
        """A `PartitionSpec` for each array."""
        rows = P(spec.stored_row_axes)
        pool = pages.Pool._make([P()] * len(pages.Pool._fields)) if spec.page_size else None
        metadata = CacheMetadata._make([rows, rows, rows if spec.ring else None, pool, rows, rows])
        return cls(Encoded.partition(spec), metadata)

    def check_whole(self, spec: Spec) -> None:
        """Raises if a caller has sliced or stacked the arrays so that they no longer agree."""
        pool = self.metadata.pool
        shape = self.metadata.lengths.shape
        whole = shape[1:] == (spec.layers,) and len(self.storage.data) == (spec.num_pages or shape[0])
        if whole and pool is not None:  # Traced rows that are out of order are frozen instead.
            order = checks.concrete(pool.rows) if isinstance(pool.rows, Array | np.ndarray) else None
            in_order = order is None or np.array_equal(order, range(shape[0]))
            whole = pool.free_count.shape == (1,) and in_order
        if not whole:
            shared = " The rows of a paged cache share one pool, so its arrays have no common row axis."
            raise ValueError(
                f"This cache's arrays were sliced or stacked.{'' if pool is None else shared} Select rows "
                "with take(), stack layers with num_layers=, and call a stack of caches under vmap."
            )
