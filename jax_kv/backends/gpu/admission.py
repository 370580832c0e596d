"""Admission to a `KVCache` as the work of one warp. The rule itself is `cache/admission.py`'s."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.backends.gpu import paging
from jax_kv.backends.gpu.decode import SideJob
from jax_kv.backends.gpu.problem import read_mask
from jax_kv.backends.gpu.reader import locate_entry
from jax_kv.backends.gpu.warp.kernel import declare_output
from jax_kv.backends.gpu.warp.warp import Warp
from jax_kv.cache.admission import Room, must_flag, require_positive
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.pages import Pool, most_pages_touched
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import LastStep, StepShape

_LAYERS_AT_ONCE = 16


class AdmissionInputs(NamedTuple):
    lengths: Array | None  # int32 [B, L]; None if they are updated here
    layer: Array
    window: Array | None
    softcap: Array | None
    mask: Array | None  # [B, T], for at most 16 tokens. For more, `counts` and `valid` replace it.
    counts: Array | None = None  # int32 [B]: the real tokens
    valid: Array | None = None  # bool [B]
    trailing_real: Array | None = None  # int32 [B]: as in `LastStep`
    table: Array | None = None  # This and the next two are a paged cache's, as in `Pool`.
    free: Array | None = None
    rows: Array | None = None


class AdmissionState(NamedTuple):
    """What admission updates in place: fields of the cache's metadata, and of its `Pool`."""

    overflowed: Array
    oldest: Array | None
    lengths: Array | None = None
    references: Array | None = None
    free_count: Array | None = None
    last_step: Array | None = None


class AdmissionOutputs(NamedTuple):
    lengths: Array  # int32 [B], before the append
    counts: Array  # int32 [B]: the tokens taken, 0 for a row that was refused
    grants: paging.Grants | None


AdmissionJob = SideJob[AdmissionInputs, AdmissionState, AdmissionOutputs]


class _Rows(NamedTuple):
    """32 rows as they are before the step, one in each lane."""

    numbers: Array  # Lanes past the end of the batch repeat its last row.
    exist: Array  # False in those lanes.
    entries: Array  # For this layer, in a flattened array [B, L].
    lengths: Array
    oldest: Array | None


class _Offer(NamedTuple):
    """The tokens that the rows bring."""

    counts: Array  # 0 for a frozen row.
    valid: Array
    trailing_real: Array | int  # As in `LastStep`.
    frozen: Array


def declare_outputs(spec: Spec, chunk: Chunk) -> AdmissionOutputs:
    rows = declare_output((chunk.batch,), jnp.int32)
    most = most_pages_touched(chunk.batch, chunk.tokens, spec.slots, chunk.packing is not None)
    return AdmissionOutputs(rows, rows, paging.declare_grants(most) if spec.page_size else None)


def admit(
    spec: Spec,
    tokens: int,
    step_shape: StepShape | None,
    warp: Warp,
    worker: Array,
    workers: int,
    inputs: AdmissionInputs,
    state: AdmissionState,
    out: AdmissionOutputs,
) -> None:
    """A `SideJob`. The warp that has no keys does it all, because rows must take their pages in order."""
    pl.when(worker == 0)(_Admission(spec, tokens, step_shape, warp, inputs, state, out).run)


@dataclasses.dataclass(frozen=True)
class _Admission:
    spec: Spec
    tokens: int
    step_shape: StepShape | None
    warp: Warp
    inputs: AdmissionInputs
    state: AdmissionState
    out: AdmissionOutputs

    @property
    def all_lengths(self) -> Array:
        lengths = self.inputs.lengths if self.state.lengths is None else self.state.lengths
        assert lengths is not None
        return lengths

    def run(self) -> None:
        spec = self.spec
        inputs = self.inputs
        lanes = self.warp.lanes
        layer = lanes.gather(inputs.layer, 0)
        window = None if inputs.window is None else lanes.gather(inputs.window, 0)
        softcap = None if inputs.softcap is None else lanes.gather(inputs.softcap, 0)
        sane = require_positive(spec.has_layer(layer), window, softcap)
        layer = jnp.clip(layer, 0, spec.layers - 1)
        pool = self._make_allocator()
        if pool is not None:
            sane &= ~pool.is_scrambled()

        def admit_rows(nth: Array, tally: paging.Tally | None) -> paging.Tally | None:
            rows = self._read_rows(nth, layer)
            offer = self._read_offer(rows)
            room = Room.of(spec, rows.lengths, rows.oldest)
            fits = rows.exist & offer.valid & sane & room.fits(offer.counts, window)
            taken = jnp.where(fits, offer.counts, 0)
            if pool is not None and tally is not None:
                taken, tally = pool.extend(tally, rows.numbers, rows.lengths, taken, self.tokens)
            self.warp.sync()  # Every lane has read the state before any lane writes it.
            lanes.scatter(self.out.lengths, rows.numbers, rows.lengths, rows.exist)
            lanes.scatter(self.out.counts, rows.numbers, taken, rows.exist)
            self._flag_refusals(rows, offer, taken)
            self._record_last_step(rows, offer, taken)
            self._advance(rows, room, taken)
            return tally

        runs = -(-self.out.counts.shape[0] // 32)
        tally = lax.fori_loop(0, runs, admit_rows, None if pool is None else pool.open())
        if pool is not None:
            pool.close(tally)

    def _make_allocator(self) -> paging.Allocator | None:
        if self.out.grants is None:
            return None
        inputs = self.inputs
        pool = Pool._make(
            [inputs.table, self.state.references, inputs.free, self.state.free_count, inputs.rows]
        )
        return paging.Allocator(self.spec, self.warp, pool, self.out.grants)

    def _read_rows(self, nth: Array, layer: Array) -> _Rows:
        """The `nth` run of 32 rows."""
        lanes = self.warp.lanes
        batch = self.out.counts.shape[0]
        numbers = lanes.range(32) + 32 * nth
        exist = numbers < batch
        numbers = jnp.minimum(numbers, batch - 1)
        entries = locate_entry(numbers, layer, self.spec.layers)
        lengths = lanes.gather(self.all_lengths, entries)
        oldest = None if self.state.oldest is None else lanes.gather(self.state.oldest, entries)
        return _Rows(numbers, exist, entries, lengths, oldest)

    def _read_offer(self, rows: _Rows) -> _Offer:
        lanes = self.warp.lanes
        inputs = self.inputs
        tokens = self.tokens
        counts = rows.numbers * 0 + tokens
        valid = rows.exist
        trailing_real = (
            tokens if inputs.trailing_real is None else lanes.gather(inputs.trailing_real, rows.numbers)
        )
        if inputs.mask is not None:
            marks, counts, valid = read_mask(lanes, inputs.mask, rows.numbers)
            # The last `n` columns are real if the highest `n` bits are set.
            trailing_real = sum(
                (marks >> (tokens - n) == 2**n - 1).astype(jnp.int32) for n in range(1, tokens + 1)
            )
        elif inputs.counts is not None and inputs.valid is not None:
            counts = lanes.gather(inputs.counts, rows.numbers)
            valid = lanes.gather(inputs.valid, rows.numbers)
        frozen = self._is_frozen(rows)
        return _Offer(jnp.where(~frozen, counts, 0), valid, trailing_real, frozen)

    def _is_frozen(self, rows: _Rows) -> Array:
        """Whether each row is flagged in any layer."""
        layers = self.spec.layers
        at_once = min(layers, _LAYERS_AT_ONCE)

        def read(run: Array, frozen: Array) -> Array:
            for nth in range(at_once):
                layer = jnp.minimum(run * at_once + nth, layers - 1)
                entries = locate_entry(rows.numbers, layer, layers)
                frozen |= self.warp.lanes.gather(self.state.overflowed, entries).astype(jnp.int32)
            return frozen

        return lax.fori_loop(0, -(-layers // at_once), read, rows.numbers * 0) != 0

    def _flag_refusals(self, rows: _Rows, offer: _Offer, taken: Array) -> None:
        """Flags a refused row in this layer, and in the layers that `must_flag`."""
        lanes = self.warp.lanes
        layers = self.spec.layers
        lanes.scatter(self.state.overflowed, rows.entries, True, rows.exist & (taken != offer.counts))
        if layers == 1:
            return
        refused = jnp.where(rows.exist, offer.counts - taken, 0)

        def flag(layer: Array, _: None) -> None:
            entries = locate_entry(rows.numbers, layer, layers)
            stays = must_flag(lanes.gather(self.all_lengths, entries, refused > 0), rows.lengths, refused)
            lanes.scatter(self.state.overflowed, entries, True, stays)

        # The loop is empty unless one of these rows was refused.
        lax.fori_loop(0, jnp.where(refused.max() > 0, layers, 0), flag, None)

    def _record_last_step(self, rows: _Rows, offer: _Offer, taken: Array) -> None:
        if self.step_shape is None:
            return
        assert self.state.last_step is not None
        record = LastStep.of_write(self.step_shape, rows.lengths, rows.lengths + taken, offer.trailing_real)
        written = rows.exist & ~offer.frozen & (taken == offer.counts)
        for nth, field in enumerate(record):
            self.warp.lanes.scatter(self.state.last_step, rows.numbers * len(record) + nth, field, written)

    def _advance(self, rows: _Rows, room: Room, taken: Array) -> None:
        """Moves a ring's oldest position on, and the lengths too unless `merge` is to do so."""
        lanes = self.warp.lanes
        if self.state.oldest is not None:
            oldest = room.evict(rows.lengths + taken)
            assert oldest is not None
            lanes.scatter(self.state.oldest, rows.entries, oldest, rows.exist)
        if self.state.lengths is not None:
            lanes.scatter(self.state.lengths, rows.entries, rows.lengths + taken, rows.exist)
