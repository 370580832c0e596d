"""`KVCache`: the public face of the cache. It checks arguments and leaves the work to its sibling modules."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jax_kv import checks
from jax_kv.cache import programs, state
from jax_kv.cache import rows as row_ops
from jax_kv.cache.formats import Quantize
from jax_kv.cache.spec import Spec, checked
from jax_kv.cache.state import CacheMetadata, State
from jax_kv.errors import CacheOverflowError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KVCache:
    """The keys and values of a batch of sequences, each with its own length. Make one with `create`.

    It is an immutable pytree, meant to be donated and carried through `lax.scan`. A derived cache may share
    storage with its parent, so donating one consumes both; `jax.tree.map(jnp.copy, cache)` keeps a branch.
    """

    _state: State
    _spec: Spec = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls,
        *,
        batch_size: int,
        capacity: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: DTypeLike = jnp.bfloat16,
        num_layers: int | None = None,
        ring: bool = False,
        quantize: Quantize | None = None,
        page_size: int | None = None,
        num_pages: int | None = None,
        sharding: NamedSharding | None = None,
    ) -> "KVCache":
        """An empty cache of `batch_size` rows that hold `capacity` tokens each.

        Args:
            dtype: That of the queries, keys and values: float32, bfloat16 or float16.
            num_layers: Stacks that many layers; `attend` then takes `layer=`.
            ring: Keeps each row's last `capacity` tokens instead of overflowing.
            quantize: Stores 8 bits a number, with one scale for each token and head.
            page_size: Makes the rows draw pages of this many tokens from one pool, and share them.
            num_pages: The pool's size. By default there are enough for every row to be full.
            sharding: Splits the rows or heads of `[B, capacity, K, D]` over a mesh.
        """
        batch_size = checks.size("batch_size", batch_size)
        options: Any = dtype, num_layers, ring, quantize, page_size, num_pages, sharding
        spec = checked(Spec(capacity, num_kv_heads, head_dim, *options), batch_size)
        return cls(programs.allocate(spec, batch_size), spec)

    @property
    def capacity(self) -> int:
        """The number of tokens that a row holds."""
        return self._spec.capacity

    @property
    def lengths(self) -> Array:
        """int32 `[B]`: the tokens that each row has taken, in the last layer. It keeps counting in a ring."""
        return self._state.metadata.lengths[..., -1, :]

    @property
    def overflowed(self) -> Array:
        """bool `[B]`: the rows refused under `jit`, and frozen until `reset`, `resume` or `put`."""
        return self._state.metadata.frozen

    @property
    def nbytes(self) -> int:
        """The size of its arrays."""
        return state.nbytes(self._state)

    @property
    def free_pages(self) -> Array | None:
        """int32 scalar: the pages left in a layer's pool, or None if the cache is not paged."""
        pool = self._state.metadata.pool
        return None if pool is None else pool.free_count[..., -1]

    def positions(self, mask_or_count: Any) -> Array:
        """int32 `[B, T]`: the position that each real new token will get, and 0 at padding."""
        if np.ndim(mask_or_count) == 0:
            count = checks.size("the count of tokens", mask_or_count, least=0)
            mask = token_mask(None, self._batch_size, count)
        else:
            mask = checks.mask(mask_or_count, self._batch_size, "T").astype(bool)
        return token_positions(mask, self.lengths)

    def read(self, layer: Any = None) -> tuple[Array, Array]:
        """A layer's keys and values, each `[B, capacity, K, D]`: oldest first, then zeros. For inspection."""
        self._check_intact()
        return programs.read(self._spec, self._state, self._layer(layer))

    def reset(self, rows: Any = None) -> "KVCache":
        """Empties the rows marked in bool `[B]`, or all."""
        return self._with_metadata(row_ops.reset, self._marked(rows))

    def resume(self, rows: Any = None) -> "KVCache":
        """Clears `overflowed` in the rows marked in bool `[B]`, or all, and keeps their tokens."""
        return self._with_metadata(row_ops.resume, self._marked(rows))

    def rewind(self, n: Any) -> "KVCache":
        """Forgets each row's last `n` tokens (an int, or int32 `[B]`), at most all of them."""
        return self._with_metadata(row_ops.rewind, checks.integers("n", n, (), (self._batch_size,), least=0))

    def take(self, indices: Any) -> "KVCache":
        """A cache whose row `i` is row `indices[i]`: reorder, drop or fork. Forks share pages."""
        indices = self._indices(indices, "rows")
        self._spec.check_rows(len(indices))
        stored, metadata = self._with_metadata(row_ops.take, indices)._state
        if not self._spec.page_size:
            stored = programs.take_storage(self._spec, stored, indices)
        return KVCache(State(stored, metadata), self._spec)

    def put(self, indices: Any, other: "KVCache") -> "KVCache":
        """Copies row `i` of `other` over row `indices[i]`. Heads must match; kind and capacity may differ."""
        if not isinstance(other, KVCache):
            raise TypeError(f"other must be a KVCache, got {type(other).__name__}.")
        for name in ("num_kv_heads", "head_dim", "layers"):
            if (ours := getattr(self._spec, name)) != (theirs := getattr(other._spec, name)):
                raise ValueError(f"other must match this cache in {name}: it has {theirs}, not {ours}.")
        self._check_intact()
        other._check_intact()
        indices = self._indices(indices, other._batch_size)
        known = checks.concrete(indices)
        if known is not None and len(set(known)) < len(known):
            raise ValueError(f"indices must name each row at most once, got {known.tolist()}.")
        new, refused = programs.put(self._spec, self._state, indices, other._spec, self._fetched(other))
        if (refused := checks.concrete(refused)) is not None and refused.any():
            row = int(refused.argmax())
            hint = " Once it has evicted tokens, a ring fits only another ring." * other._spec.ring
            raise CacheOverflowError(
                f"Row {row} of other, at length {_on_host(other.lengths)[row]}, does not fit "
                f"{self._room()}.{hint}"
            )
        return KVCache(new, self._spec)

    def __repr__(self) -> str:
        options = {field.name: getattr(self._spec, field.name) for field in dataclasses.fields(self._spec)}
        rows = getattr(self._state.metadata.lengths, "shape", ("?",))[-1]
        given = ", ".join(f"{name}={value}" for name, value in options.items() if value not in (None, False))
        return f"KVCache(batch_size={rows}, {given})"

    @property
    def _batch_size(self) -> int:
        return self._state.metadata.lengths.shape[-1]

    def _check_intact(self) -> None:
        stored, metadata = self._state
        expected = (self._spec.layers, self._batch_size), self._spec.num_pages or self._batch_size
        if (metadata.lengths.shape, len(stored.data)) != expected:
            raise ValueError(
                "This cache's arrays were sliced or stacked, but they have no common row axis. Select rows "
                "with take(), stack layers with num_layers=, and call a stack of caches under vmap."
            )

    def _seek(self, input_pos: Any, mask: Any, window: int) -> "KVCache":
        """Prepares a step over all layers, in which the real tokens get `input_pos`, or the next positions.

        Rows are rewound to fit. One with a gap is handled like an overflow. So is, when traced, one that a
        layer with this `window` would refuse: before it loses a token, and before any layer takes one.
        """
        mask = checks.mask(mask, self._batch_size, "T").astype(bool)
        input_pos = self.positions(mask) if input_pos is None else input_pos
        positions = checks.integers("input_pos", input_pos, mask.shape[1:], mask.shape)
        back = row_ops.steps_back(self.lengths, positions, mask)
        if (known := checks.concrete(back)) is not None and (known < 0).any():
            row = int(known.argmin())
            given = np.broadcast_to(_on_host(positions), mask.shape)[row][_on_host(mask)[row]]
            raise CacheOverflowError(
                f"input_pos must be consecutive and start between 0 and the row's length. Row {row} has "
                f"length {_on_host(self.lengths)[row]} and got {np.array2string(given, threshold=12)}."
            )
        if known is None:
            return self._with_metadata(row_ops.rewind_to_append, (back, mask, np.int32(window)))
        # A step that is not traced raises if it must, and the caller keeps this cache.
        return self._with_metadata(row_ops.rewind, back)

    def _lengths_of(self, layer: Any) -> Array:
        return jnp.take(self._state.metadata.lengths, self._layer(layer), axis=0, mode="clip")

    def _fetched(self, other: "KVCache") -> State:
        """The other's arrays on this cache's devices, where a compiled program can read both."""
        ours, theirs = (cache._spec.sharding and cache._spec.sharding.mesh for cache in (self, other))
        if ours == theirs or checks.is_traced(self, other):
            return other._state
        return jax.device_put(
            other._state, NamedSharding(ours, P()) if ours else self._state.storage.data.sharding
        )

    def _layer(self, layer: Any) -> Array:
        stacked = self._spec.num_layers
        if stacked and layer is None:
            raise ValueError(f"This cache stacks {stacked} layers: pass layer= to say which.")
        if not stacked and layer is not None:
            raise ValueError(
                "layer was given, but this cache has no stacked layers: create it with num_layers=."
            )
        return checks.integers("layer", 0 if layer is None else layer, (), least=0, below=self._spec.layers)

    def _marked(self, rows: Any) -> Array:
        if rows is None:
            rows = np.ones(self._batch_size, bool)
        return checks.array("rows (a mark for each row, not indices)", rows, "bool", (self._batch_size,))

    def _indices(self, indices: Any, count: int | str) -> Array:
        if not checks.is_traced(indices) and np.size(indices) == 0:
            raise ValueError("indices must name at least one row.")
        return checks.integers("indices", indices, (count,), least=0, below=self._batch_size)

    def _with_metadata(self, operation: Callable[..., CacheMetadata], argument: Any) -> "KVCache":
        """Storage stays out of the compiled call, which would copy it."""
        self._check_intact()
        metadata = programs.update_metadata(self._spec, operation, self._state.metadata, argument)
        return KVCache(self._state._replace(metadata=metadata), self._spec)

    def _room(self) -> str:
        if self.free_pages is None or checks.is_traced(self):
            return f"capacity {self.capacity}"
        return f"capacity {self.capacity} with {self.free_pages} free pages of {self._spec.page_size} tokens"


def token_mask(mask: Any, batch: int, tokens: int) -> Array:
    """bool `[B, T]`: the real tokens, which are all of them if `mask` is None."""
    if mask is None:
        return jnp.ones((batch, tokens), bool)
    return jnp.asarray(checks.mask(mask, batch, tokens), bool)


def token_positions(mask: Array, lengths: Array | None) -> Array:
    """int32 `[B, T]`: where the real tokens stand after `lengths` earlier ones, and 0 at padding."""
    ranks = jnp.cumsum(mask, axis=1, dtype=jnp.int32) - 1
    return jnp.where(mask, ranks if lengths is None else lengths[:, None] + ranks, 0)


def raise_if_refused(before: KVCache, after: KVCache, mask: Any) -> None:
    """Turns the flags of a compiled append into an error, unless the caller is being traced too."""
    if checks.is_traced(after):
        return
    counts = _on_host(mask).astype(bool).sum(1)
    refused = np.flatnonzero(_on_host(after.overflowed) & (counts > 0))
    if not refused.size:
        return
    row = refused[0]
    if _on_host(before.overflowed)[row]:
        cause = "it is frozen by an earlier overflow. Call resume(), reset() or put() first"
    elif before._spec.ring:
        cause = (
            "their window reaches a key that was evicted. Use a smaller window (a rewind by n needs "
            "capacity >= window + n), or reset() the row"
        )
    else:
        cause = f"they do not fit {before._room()}. Make room with rewind() or reset(), or use a larger cache"
    raise CacheOverflowError(
        f"Row {row}, at length {_on_host(before.lengths)[row]}, cannot take {counts[row]} more "
        f"tokens: {cause}."
    )


def _on_host(value: Any) -> np.ndarray:
    return np.asarray(checks.concrete(value))
