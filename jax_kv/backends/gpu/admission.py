"""Admission to a `KVCache` as the work of one warp. The rule itself is `cache/admission.py`'s."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.backends.gpu import paging
from jax_kv.backends.gpu.problem import read_mask
from jax_kv.backends.gpu.warp.lanes import Ref
from jax_kv.backends.gpu.warp.warp import Warp
from jax_kv.cache.admission import Room, must_stay, require_positive
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.last_step import Form, LastStep
from jax_kv.cache.pages import Pool
from jax_kv.cache.spec import Spec

_LAYERS_AT_ONCE = 16


class Inputs(NamedTuple):
    lengths: Ref  # int32 [B, L]; None if they are updated here
    layer: Ref
    window: Ref
    softcap: Ref
    mask: Ref  # [B, T], for at most 16 tokens. For more, `counts` and `valid` replace it.
    counts: Ref = None  # int32 [B]: the real tokens
    valid: Ref = None  # bool [B]
    unpadded: Ref = None  # int32 [B]: as in `LastStep`
    table: Ref = None
    free: Ref = None
    rows: Ref = None


class Updated(NamedTuple):
    overflowed: Ref
    oldest: Ref
    lengths: Ref = None
    references: Ref = None
    free_count: Ref = None
    last_step: Ref = None


class Outputs(NamedTuple):
    lengths: Ref  # int32 [B], before the append
    counts: Ref  # int32 [B]: the tokens taken, 0 for a row that was refused
    grants: paging.Grants | None


def output_shapes(spec: Spec, chunk: Chunk) -> Outputs:
    rows = jax.ShapeDtypeStruct((chunk.batch,), jnp.int32)
    return Outputs(rows, rows, paging.grant_shapes(spec, chunk) if spec.page_size else None)


def admit(
    spec: Spec,
    tokens: int,
    form: Form | None,
    warp: Warp,
    turn: Array,
    turns: int,
    inputs: Inputs,
    updated: Updated,
    out: Outputs,
) -> None:
    """A `SideJob`. The warp that has no keys does it all, because rows must take their pages in order."""
    pl.when(turn == 0)(functools.partial(_admit, spec, tokens, form, warp, inputs, updated, out))


def _admit(
    spec: Spec, tokens: int, form: Form | None, warp: Warp, inputs: Inputs, updated: Updated, out: Outputs
) -> None:
    lanes = warp.lanes
    batch = out.counts.shape[0]
    layer = lanes.gather(inputs.layer, 0)
    window, softcap = (
        None if ref is None else lanes.gather(ref, 0) for ref in (inputs.window, inputs.softcap)
    )
    sane = require_positive(spec.has_layer(layer), window, softcap)
    layer = jnp.clip(layer, 0, spec.layers - 1)
    pool = None
    if out.grants is not None:
        arrays = Pool(inputs.table, updated.references, inputs.free, updated.free_count, inputs.rows)
        pool = paging.Allocator(spec, warp, arrays, out.grants)
        sane &= ~pool.is_scrambled()
    all_lengths = inputs.lengths if updated.lengths is None else updated.lengths

    def take_rows(chunk: Array, tally: Any) -> Any:
        rows = lanes.range(32) + 32 * chunk
        exist = rows < batch
        rows = jnp.minimum(rows, batch - 1)
        index = rows if spec.layers == 1 else rows * spec.layers + layer
        lengths = lanes.gather(all_lengths, index)
        oldest = None if updated.oldest is None else lanes.gather(updated.oldest, index)
        counts = rows * 0 + tokens
        valid = exist
        unpadded: Any = tokens if inputs.unpadded is None else lanes.gather(inputs.unpadded, rows)
        if inputs.mask is not None:
            marks, counts, valid = read_mask(lanes, inputs.mask, rows)
            # The last `n` columns are real if the highest `n` bits are set.
            unpadded = sum(
                (marks >> (tokens - n) == 2**n - 1).astype(jnp.int32) for n in range(1, tokens + 1)
            )
        elif inputs.counts is not None:
            counts = lanes.gather(inputs.counts, rows)
            valid = lanes.gather(inputs.valid, rows)
        frozen = _frozen(warp, updated.overflowed, rows)
        counts = jnp.where(frozen, 0, counts)
        room = Room.of(spec, lengths, oldest)
        taken = jnp.where(exist & valid & sane & room.fits(counts, window), counts, 0)
        if pool is not None:
            taken, tally = pool.extend(tally, rows, lengths, taken, tokens)
        warp.sync()
        lanes.scatter(out.lengths, rows, lengths, exist)
        lanes.scatter(out.counts, rows, taken, exist)
        lanes.scatter(updated.overflowed, index, True, exist & (taken != counts))
        if spec.layers > 1:
            _flag_other_layers(
                warp, all_lengths, updated.overflowed, rows, lengths, jnp.where(exist, counts - taken, 0)
            )
        if form is not None:
            record = LastStep.of_write(form, lengths, lengths + taken, unpadded)
            written = exist & ~frozen & (taken == counts)
            for nth, field in enumerate(record):
                lanes.scatter(updated.last_step, rows * len(record) + nth, field, written)
        if oldest is not None:
            lanes.scatter(updated.oldest, index, room.evict(lengths + taken), exist)
        if updated.lengths is not None:
            lanes.scatter(updated.lengths, index, lengths + taken, exist)
        return tally

    tally = lax.fori_loop(0, -(-batch // 32), take_rows, None if pool is None else pool.open())
    if pool is not None:
        pool.close(tally)


def _flag_other_layers(
    warp: Warp, lengths: Ref, overflowed: Ref, rows: Array, start: Array, refused: Array
) -> None:
    """Sets the flags of `must_stay`. It takes no turns unless one of these rows was refused."""
    layers = overflowed.shape[1]

    def flag(layer: Array, _: None) -> None:
        index = rows * layers + layer
        stays = must_stay(warp.lanes.gather(lengths, index, refused > 0), start, refused)
        warp.lanes.scatter(overflowed, index, True, stays)

    lax.fori_loop(0, jnp.where(refused.max() > 0, layers, 0), flag, None)


def _frozen(warp: Warp, overflowed: Ref, rows: Array) -> Array:
    """Whether each row is flagged in any layer."""
    layers = overflowed.shape[1]
    at_once = min(layers, _LAYERS_AT_ONCE)

    def read(chunk: Array, frozen: Array) -> Array:
        for nth in range(at_once):
            layer = jnp.minimum(chunk * at_once + nth, layers - 1)
            frozen |= warp.lanes.gather(overflowed, rows if layers == 1 else rows * layers + layer).astype(
                jnp.int32
            )
        return frozen

    return lax.fori_loop(0, -(-layers // at_once), read, rows * 0) != 0
