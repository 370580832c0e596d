"""One step of cached attention: admit the rows, write their new tokens, attend, and finish.

`attend` and flash-attn's functions all run this step. They differ in the `StepCache` that they give it.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_kv import checks, compat
from jax_kv.attention.scoring import Attended, Scoring
from jax_kv.attention.visibility import UNBOUNDED, ChunkMask, Visibility, Window
from jax_kv.cache import admission, quantize, storage
from jax_kv.cache.admission import Admitted
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.spec import Spec
from jax_kv.cache.state import State
from jax_kv.cache.storage import Store
from jax_kv.rope import Rotation, rotate

Attend = Callable[[Array, Store, Visibility, Scoring], Attended]
Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RotaryTables:
    """Angles by which the step itself rotates the new keys and the queries, as flash-attn does."""

    cos: Array  # [positions, pairs]
    sin: Array
    interleaved: bool = dataclasses.field(metadata={"static": True})
    # Whether each query is rotated by its own position, rather than by the first query's.
    queries_advance: bool = dataclasses.field(metadata={"static": True})

    def apply(self, x: Array, lengths: Array, advance: bool) -> Array:
        """Rotates `x` `[B, T, heads, D]` to the positions from each row's length on."""
        positions = lengths[:, None] + jnp.arange(x.shape[1], dtype=jnp.int32)[None] * int(advance)
        cos = jnp.take(self.cos, positions, axis=0, mode="clip")
        sin = jnp.take(self.sin, positions, axis=0, mode="clip")
        return rotate(x, cos, sin, self.interleaved)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Projected:
    """Marks a call whose query, key and value are computed just before it, by a layer's projections."""


class Call(NamedTuple):
    """One call of attention, whichever function it came through. Its arguments have been checked."""

    query: Array  # [B, T, H, D], or [1, N, H, D] if the chunk is packed
    key: Array | None  # [B, T, K, D]. None only reads: the queries are then their row's last tokens.
    value: Array | None  # [B, T, K, value_dim]. None if there is no key, or if the keys hold the values.
    chunk: Chunk
    scoring: Scoring
    window: Window
    sinks: Array | None = None  # [H], or a scalar for all heads
    rotary: RotaryTables | None = None
    rotation: Rotation | None = None  # A layer's RoPE, still to be applied to the query and the key.
    projected: Projected | None = None
    # A device with a copy of the whole pool stores every row's keys, but has queries only for these rows.
    local_rows: Array | None = None

    @property
    def new_tokens(self) -> int:
        """The `T` of the keys. Only in flash-attn's function can it differ from that of the queries."""
        return 0 if self.key is None else self.key.shape[1]

    @property
    def valid(self) -> Array:
        """bool `[B]`: the rows whose arguments are valid. Under `jit` a bad value cannot raise an error."""
        return admission.require_positive(self.chunk.valid, self.window.left, self.scoring.softcap)

    @property
    def local_chunk(self) -> Chunk:
        return self.chunk if self.local_rows is None else self.chunk.of_rows(self.local_rows)

    def select_local(self, arrays: Tree) -> Tree:
        """The `local_rows` of each array `[B, ...]`."""
        if (rows := self.local_rows) is None:
            return arrays
        return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, rows[0], len(rows)), arrays)

    def rotate(self, lengths: Array) -> "Call":
        """Applies `rotary`, if there is one, to tokens that follow `lengths`."""
        if self.rotary is None or self.key is None:
            return self
        query = self.rotary.apply(self.query, lengths, self.rotary.queries_advance)
        key = self.rotary.apply(self.key, lengths, advance=True)
        return self._replace(query=query, key=key, rotary=None)

    def apply_rotation(self) -> "Call":
        if self.rotation is None:
            return self
        query, key = jax.tree.map(self.rotation.apply, (self.query, self.key))
        return self._replace(query=query, key=key, rotation=None)

    def visibility(self, end: Array, counts: Array | None, start: Array | None = None) -> Visibility:
        """What each local row's `counts` queries see, when they are its last tokens from `start` to `end`.

        `counts` is None only for the GPU's fused step, whose kernels count the queries themselves.
        """
        chunk = self.local_chunk
        chunk_mask = ChunkMask.of(chunk, self.window, self.scoring.may_use_distance)
        packed_at = None if chunk.packing is None else chunk.packing.starts
        return Visibility(end, cast(Array, counts), start, None, self.window, chunk_mask, packed_at)

    def finish(self, attended: Attended, served: Array) -> Attended:
        """What the caller gets, from a back end's results for the rows that were `served`, bool `[B]`."""
        chunk = self.local_chunk
        out = chunk.restore_token_order(attended.out)
        lse = chunk.restore_token_order(attended.lse)
        if self.sinks is not None:  # What a back end left at padding must not reach the sinks' gradient.
            known = (chunk.real & chunk.broadcast_to_tokens(served))[..., None]
            out = jnp.where(known[..., None], out, 0)
            lse = jnp.where(known, lse, 0)
        out, lse = Attended(out, lse).add_sinks(self.sinks)
        return Attended(fill_gaps(chunk, out, served, 0), fill_gaps(chunk, lse, served, -jnp.inf))


def fill_gaps(chunk: Chunk, tokens: Array, served: Array, padding: float) -> Array:
    """`tokens` `[B, T, ...]`, with `padding` at the padding, and NaN in the rows that were not `served`."""
    features = tuple(range(2, tokens.ndim))
    real = jnp.expand_dims(chunk.real, features)
    refused = jnp.expand_dims(chunk.broadcast_to_tokens(~served & (chunk.counts > 0)), features)
    return jnp.where(real, checks.fill_nan(tokens, refused), padding)


class StepCache(Protocol):
    """What a step runs on: a `CacheLayer`, or flash-attn's arrays as a `FlashCache`. It is a pytree.

    The GPU fuses the step for those two classes alone, so any other goes through `run_step` there too.
    """

    def admit(self, call: Call) -> tuple[Self, Admitted]:
        """Decides which rows have room for the call, and records that."""

    def encode(self, call: Call, admitted: Admitted) -> tuple[Self, Store]:
        """Puts the call's keys and values in the format of storage."""

    def write(self, call: Call, admitted: Admitted, new: Store) -> Self:
        """Stores what `encode` gave in the admitted rows."""

    def view(self, call: Call) -> Store:
        """Where the keys and values of the call's local rows lie."""

    def evicts_own_window(self, call: Call) -> bool:
        """Whether the write could overwrite keys that the call's first query sees."""

    def order_after(self, read: Attended) -> Self:
        """The same cache, but the compiler will move none of its tokens until `read` is computed."""


Cache = TypeVar("Cache", bound=StepCache)


def run_step(attend: Attend, cache: Cache, call: Call) -> tuple[Attended, Cache]:
    """The step around a back end's `attend`."""
    cache, admitted = cache.admit(call)
    call = call.rotate(admitted.lengths).apply_rotation()
    visibility = call.visibility(*call.select_local((admitted.ends, admitted.counts, admitted.first_keys)))
    query = call.local_chunk.move_padding_last(call.query)
    scoring = call.scoring.normalise(len(visibility.end), query.shape[2])

    if cache.evicts_own_window(call):
        cache, new = cache.encode(call, admitted)
        attended = _attend_before_writing(attend, query, cache.view(call), new, visibility, scoring)
        cache = _write_after(attended, cache, call, admitted, new)
    else:
        if call.key is not None:
            cache, new = cache.encode(call, admitted)
            cache = cache.write(call, admitted, new)
        attended = attend(query, cache.view(call), visibility, scoring)
        if call.chunk.chunk_mask is not None:
            # `KVCache.keep` follows a draft tree, and moves tokens. Unless it waits, XLA copies the cache.
            cache = cache.order_after(attended)
    return call.finish(attended, visibility.query_counts > 0), cache


def _attend_before_writing(
    attend: Attend, query: Array, ring: Store, new: Store, visibility: Visibility, scoring: Scoring
) -> Attended:
    """A long chunk attends to the ring as it stands and to itself, and the two results are merged."""
    lengths = visibility.end - visibility.query_counts
    past = attend(query, ring, visibility._replace(end=lengths, origin=lengths), scoring)
    if (starts := visibility.packed_at) is None:
        return past.merge(attend(query, new, visibility._replace(end=visibility.query_counts), scoring))
    new = dataclasses.replace(new, table=jnp.zeros_like(starts)[:, None])  # All rows read the one page.
    within_page = visibility._replace(start=starts, end=starts + visibility.query_counts)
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
            # A layer that shares another's keys only reads, in the middle of a pass in which other layers
            # write. Their rows were admitted, so only its own window or soft cap can get a row refused.
            may_refuse_mid_pass = window.causal and (
                window.left is not None or call.scoring.softcap is not None
            )
            metadata, admitted = admission.admit_queries(*arguments, may_refuse_mid_pass)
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

    def view(self, call: Call) -> Store:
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
