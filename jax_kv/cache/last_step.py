"""What each row remembers of its latest write, so that a later call can tell when it would go wrong.

Some steps, plain decode among them, record nothing and so cost nothing more. A record that they have left
behind shows by its `end`, which is then no layer's length.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_kv.cache.chunk import Chunk
from jax_kv.cache.spec import Spec


class LastStep(NamedTuple):
    """One row's record, or every row's as int32 `[B]`. A cache holds them side by side, as `[B, fields]`."""

    start: Any  # The row's length before the write, in the layer that was written.
    end: Any  # Its length afterwards.
    columns: Any  # The step's `T`, or 0 if the row's last tokens do not stand in a step's columns.
    unpadded: Any  # How many of those columns follow the row's last padding.
    tree: Any  # 1 if the step had a `chunk_mask`.

    @classmethod
    def of(cls, records: Array) -> "LastStep":
        return cls._make(records[..., nth] for nth in range(len(cls._fields)))

    @classmethod
    def of_write(cls, form: "Form", start: Array, end: Array, unpadded: Array | int) -> "LastStep":
        """Elementwise, since a GPU kernel calls this too."""
        zero = start * 0
        return cls(start, end, zero + form.columns, zero + unpadded, zero + int(form.tree))

    def joined(self) -> Array:
        return jnp.stack(self, axis=-1)

    def is_current(self, lengths: Array) -> Array:
        """bool `[B]`: no later write has gone unrecorded. `lengths` is `[B, L]`."""
        return (self.end > 0) & (lengths == self.end[..., None]).any(-1)

    def matters(self, lengths: Array) -> Array:
        """bool `[B]`: `keep` or `reported_lengths` would act on this record."""
        first_step = (self.start == 0) & (lengths[..., -1] == 0)
        return self.is_current(lengths) & ((self.unpadded < self.columns) | (self.tree > 0) | first_step)

    def shortened(self, before: Array, longest: Array) -> "LastStep":
        """The records of rows that were cut from the lengths `before` to at most `longest` tokens."""
        longest = jnp.where(self.is_current(before), longest, 0)  # Or an old record could match again.
        return self._replace(
            start=jnp.minimum(self.start, longest),
            end=jnp.minimum(self.end, longest),
            columns=jnp.where(longest < self.end, 0, self.columns),
        )


class Form(NamedTuple):
    """The part of a record that is known while tracing."""

    columns: int
    tree: bool


def form_of(spec: Spec, chunk: Chunk) -> Form | None:
    """None if the step needs no record: `keep` reads those of masks, and stacked layers those of prompts."""
    has_mask = chunk.mask is not None or chunk.chunk_mask is not None
    if not has_mask and (chunk.tokens == 1 or spec.layers == 1):
        return None
    return Form(chunk.tokens if chunk.packing is None else 0, chunk.chunk_mask is not None)


def count_unpadded(chunk: Chunk) -> Array:
    """`LastStep.unpadded`, int32 `[B]`."""
    if chunk.mask is None:
        return jnp.full(chunk.batch, chunk.tokens, jnp.int32)
    following = jnp.arange(chunk.tokens - 1, -1, -1, dtype=jnp.int32)[None]
    return jnp.where(chunk.real, chunk.tokens, following).min(1)


def last_stored(lengths: Array) -> Array:
    """From `lengths` `[B, L]`, each row's length in the last layer that holds any of its tokens."""
    layers = jnp.broadcast_to(jnp.arange(lengths.shape[-1], dtype=jnp.int32), lengths.shape)
    last = jnp.where(lengths > 0, layers, 0).max(-1, keepdims=True)
    return jnp.where(layers == last, lengths, 0).sum(-1, dtype=jnp.int32)


def reported_lengths(lengths: Array, overflowed: Array, records: Array, chunk: Chunk | None = None) -> Array:
    """One length for each row of `lengths` `[B, L]`, which holds still while a step runs through the layers.

    That is the last layer's length. Where that layer is empty, either the row's first step has not reached
    it or was refused there, or the layer never stores, and the last that does stands in for it. The `chunk`
    that is to come helps to tell these apart: within one step, the layers that have run hold just its tokens.
    """
    stand_in = last_stored(lengths)
    record = LastStep.of(records)
    first_step = (record.is_current(lengths) & (record.start == 0)) | (stand_in == 1)
    if chunk is not None:
        same_columns = (record.columns == chunk.tokens) & (chunk.mask is None)  # A count that omits padding.
        first_step &= (stand_in == chunk.counts) | same_columns
    refused_there = overflowed[..., -1] & ~overflowed.all(-1)
    return jnp.where((lengths[..., -1] == 0) & (first_step | refused_there), 0, stand_in)
