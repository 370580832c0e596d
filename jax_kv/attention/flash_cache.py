"""flash-attn's kind of cache: the caller's own arrays and lengths, as something that a step can run on."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv.attention.scoring import Attended
from jax_kv.attention.step import Call
from jax_kv.cache import pages
from jax_kv.cache.admission import Admitted, Room
from jax_kv.cache.pages import Places
from jax_kv.cache.storage import Store


class FlashCache(NamedTuple):
    """A `StepCache`. The caller keeps the lengths, so a step changes only the arrays, and sets `fits`."""

    arrays: Store  # Keys and values [P, S, K, D], with a page table or with a page for each row.
    lengths: Array  # int32 [B]: the position after each row's last key, before the step
    starts: Array | None = None  # int32 [B]: the position of each row's first key; None is 0
    fits: Array | None = None  # bool [B]. The other rows were not written, and their results are NaN.

    def limit(self, call: Call) -> int:
        """The greatest length after the call at which every token has a slot and, if needed, an angle."""
        if call.rotary is None:
            return self.arrays.slots_a_row
        rotated = max(call.new_tokens, call.query.shape[1] if call.rotary.queries_advance else 1)
        return min(self.arrays.slots_a_row, call.rotary.cos.shape[0] - rotated + call.new_tokens)

    def admit(self, call: Call) -> tuple["FlashCache", Admitted]:
        table = self.arrays.table
        ends = self.lengths + call.new_tokens
        room = Room(self.lengths, self.limit(call), start=0 if self.starts is None else self.starts)
        fits = call.chunk.valid & room.fits(call.new_tokens)
        if table is not None:
            fits &= pages.pages_exist(table, ends, self.arrays.slots, len(self.arrays.keys))
            if call.new_tokens:
                fits &= ~_find_collisions(self._locate(call), fits)
        counts = jnp.where(fits, call.chunk.counts, 0)
        return self._replace(fits=fits), Admitted(self.lengths, jnp.where(fits, ends, 0), counts, self.starts)

    def encode(self, call: Call, admitted: Admitted) -> tuple["FlashCache", Store]:
        assert call.key is not None
        assert call.value is not None
        return self, Store(call.key, call.value)

    def write(self, call: Call, admitted: Admitted, new: Store) -> "FlashCache":
        old = self.arrays
        served = admitted.counts[:, None] > 0
        own_pages = old.table is None and len(old.keys) == len(new.keys)
        scatter = _scatter_by_row if own_pages else _scatter
        places = self._locate(call)
        keys = scatter(old.keys, places, new.keys, served)
        values = scatter(old.values, places, new.values, served)
        return self._replace(arrays=Store(keys, values, table=old.table))

    def view(self, call: Call) -> Store:
        return self.arrays

    def evicts_own_window(self, call: Call) -> bool:
        return False

    def order_after(self, read: Attended) -> "FlashCache":
        return self

    def _locate(self, call: Call) -> Places:
        """Where the call's new tokens go."""
        rows = jnp.arange(len(self.lengths), dtype=jnp.int32)[:, None]
        positions = pages.count_from(self.lengths, call.new_tokens)
        return pages.locate(self.arrays.table, rows, positions, self.arrays.slots)


def _scatter(array: Array, places: Places, tokens: Array, where: Array) -> Array:
    """Writes tokens `[B, T, K, D]` to any places. A page past the last is dropped; -1 would wrap."""
    return array.at[jnp.where(where, places.pages, len(array)), places.slots].set(tokens, mode="drop")


def _scatter_by_row(array: Array, places: Places, tokens: Array, where: Array) -> Array:
    """`_scatter` from row `b` to page `b`. Devices that split the rows then exchange nothing."""
    slots = jnp.where(where, places.slots, array.shape[1])
    return jax.vmap(lambda page, slots, tokens: page.at[slots].set(tokens, mode="drop"))(array, slots, tokens)


def _find_collisions(places: Places, writes: Array) -> Array:
    """bool `[B]`: the rows that write to a slot that is written twice. `places` is `[B, T]`."""
    rows = jnp.broadcast_to(jnp.arange(len(writes), dtype=jnp.int32)[:, None], places.pages.shape)
    ids = jnp.where(writes[:, None], places.pages, -1 - rows)  # A row that does not write collides with none.
    ids, slots, rows = lax.sort((ids.ravel(), places.slots.ravel(), rows.ravel()), num_keys=2)
    same = (ids[1:] == ids[:-1]) & (slots[1:] == slots[:-1])
    return jnp.zeros_like(writes).at[rows].max(jnp.pad(same, (1, 0)) | jnp.pad(same, (0, 1)))
