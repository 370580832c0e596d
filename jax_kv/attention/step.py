"""One step of cached attention: admit the rows, write their new tokens, attend, and finish.

`attend` and flash-attn's functions all run this step. They differ in the `StepCache` that they give it.
"""

import dataclasses
from collections.abc import Callable
from typing import Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv import compat
from jax_kv.attention.call import Call
from jax_kv.attention.scoring import Attended, Scoring
from jax_kv.attention.visibility import UNBOUNDED, Visibility
from jax_kv.cache import admission, quantize, storage
from jax_kv.cache.admission import Admitted
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State
from jax_kv.cache.storage import Store

Attend = Callable[[Array, Store, Visibility, Scoring], Attended]


class StepCache(Protocol):
    """What a step runs on: a `CacheLayer`, or flash-attn's arrays as a `FlashCache`. It is a pytree."""

    def admit(self, call: Call) -> tuple[Self, Admitted]:
        """Decides which rows have room for the call, and records that."""

    def encode(self, call: Call, admitted: Admitted) -> tuple[Self, Store]:
        """Puts the call's keys and values in the format of storage."""

    def write(self, call: Call, admitted: Admitted, new: Store) -> Self:
        """Stores what `encode` gave in the admitted rows."""

    def store(self, call: Call) -> Store:
        """Where the keys and values of the call's local rows lie."""

    def evicts_own_window(self, call: Call) -> bool:
        """Whether the write could overwrite keys that the call's first query sees."""

    def order_after(self, read: Attended) -> Self:
        """The same cache, but the compiler will move none of its tokens until `read` is computed."""


Cache = TypeVar("Cache", bound=StepCache)


def run_step(attend: Attend, cache: Cache, call: Call) -> tuple[Attended, Cache]:
    """The step around a back end's `attend`."""
    cache, admitted = cache.admit(call)
    call = call.rotate(admitted.lengths)
    visibility = call.visibility(*call.select_local((admitted.ends, admitted.counts, admitted.starts)))
    query = call.local_chunk.move_padding_last(call.query)
    scoring = call.scoring.normalise(len(visibility.end), query.shape[2])

    if cache.evicts_own_window(call):
        cache, new = cache.encode(call, admitted)
        attended = _attend_before_writing(attend, query, cache.store(call), new, visibility, scoring)
        cache = _write_after(attended, cache, call, admitted, new)
    else:
        if call.key is not None:
            cache, new = cache.encode(call, admitted)
            cache = cache.write(call, admitted, new)
        attended = attend(query, cache.store(call), visibility, scoring)
        if call.chunk.chunk_mask is not None:  # A `keep` may follow, which would otherwise copy the cache.
            cache = cache.order_after(attended)
    return call.finish(attended, visibility.queries > 0), cache


def _attend_before_writing(
    attend: Attend, query: Array, ring: Store, new: Store, visibility: Visibility, scoring: Scoring
) -> Attended:
    """A long chunk attends to the ring as it stands and to itself, and the two results are merged."""
    lengths = visibility.end - visibility.queries
    past = attend(query, ring, visibility._replace(end=lengths, origin=lengths), scoring)
    if (starts := visibility.packed_at) is None:
        return past.merge(attend(query, new, visibility._replace(end=visibility.queries), scoring))
    new = dataclasses.replace(new, table=jnp.zeros_like(starts)[:, None])  # All rows read the one page.
    within_page = visibility._replace(start=starts, end=starts + visibility.queries)
    return past.merge(attend(query, new, within_page, scoring))


def _write_after(read: Attended, cache: Cache, call: Call, admitted: Admitted, new: Store) -> Cache:
    """The write, made to wait for the `read`. Otherwise XLA copies the ring."""
    if compat.DROPS_BARRIERS_EARLY:
        admitted = admitted._replace(counts=_add_data_dependency(admitted.counts, read))
    else:
        _, cache = lax.optimization_barrier((read, cache))
    return cache.write(call, admitted, new)


def _add_data_dependency(counts: Array, read: Attended) -> Array:
    """The same counts, which seem to depend on `read`: XLA cannot tell that the bound is never met."""
    return jnp.minimum(counts, UNBOUNDED + (read.lse[0, 0, 0] > 0).astype(jnp.int32))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CacheLayer:
    """One layer of a `KVCache`, as a `StepCache`."""

    spec: Spec = dataclasses.field(metadata={"static": True})
    state: State  # Of all the layers.
    layer: Array  # int32 []. If it is traced and out of range, every row is refused.

    @property
    def index(self) -> Array:
        """The layer, clamped into range."""
        return self.layer.clip(0, self.spec.layers - 1)

    def update(self, state: State) -> "CacheLayer":
        return dataclasses.replace(self, state=state)

    def admit(self, call: Call) -> tuple["CacheLayer", Admitted]:
        window = call.window
        arguments = self.spec, self.state.metadata, self.layer, call.chunk, window.left, call.valid
        if call.key is not None:
            metadata, admitted = admission.admit_tokens(*arguments)
        else:
            # A causal read belongs to a step in which other layers write the same tokens. If those writes
            # were admitted, only this call's own window or soft cap can get the read refused.
            mid_step = window.causal and (window.left is not None or call.scoring.softcap is not None)
            metadata, admitted = admission.admit_queries(*arguments, mid_step)
        return self.update(self.state._replace(metadata=metadata)), admitted

    def encode(self, call: Call, admitted: Admitted) -> tuple["CacheLayer", Store]:
        assert call.key is not None
        stored, new = quantize.encode_chunk(
            self.spec, self.state.storage, self.index, admitted.lengths, call.chunk, call.key, call.value
        )
        return self.update(self.state._replace(storage=stored)), Store.of(self.spec, new, jnp.int32(0))

    def write(self, call: Call, admitted: Admitted, new: Store) -> "CacheLayer":
        tokens = new.to_encoded()
        return self.update(
            storage.write_chunk(self.spec, self.state, self.index, admitted, call.chunk, tokens)
        )

    def store(self, call: Call) -> Store:
        stored = self.state.storage.narrow(self.index, call.local_rows)
        return Store.of(self.spec, stored, self.index, call.select_local(self.state.metadata.table))

    def evicts_own_window(self, call: Call) -> bool:
        return self.spec.ring and self.spec.capacity + call.new_tokens - 1 > self.spec.slots

    def order_after(self, read: Attended) -> "CacheLayer":
        metadata = self.state.metadata
        lengths = _add_data_dependency(metadata.lengths, read)  # Whatever moves tokens needs the lengths.
        if jax.typeof(lengths) != jax.typeof(metadata.lengths):
            return self  # In a caller's `shard_map` the lengths would start to vary over the heads' axes.
        return self.update(self.state._replace(metadata=metadata._replace(lengths=lengths)))
