"""`KVCache`: the public face of the cache. It checks arguments and leaves the work to its sibling modules."""

import copy
import dataclasses
from collections.abc import Callable
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jax_kv import checks, derivatives
from jax_kv.cache import description, last_step, programs
from jax_kv.cache import rows as row_ops
from jax_kv.cache.admission import LONGEST_ROW
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.quantize import BF16_AS_INTEGERS, Quantize
from jax_kv.cache.spec import LARGEST_SIZE, Spec, checked
from jax_kv.cache.state import CacheMetadata, State
from jax_kv.checks import Values
from jax_kv.derivatives import Tree
from jax_kv.errors import CacheOverflowError


class CacheOptions(TypedDict, total=False):
    """The optional arguments of `KVCache.create`, for the methods that pass them on."""

    dtype: DTypeLike
    num_layers: int | None
    ring: bool
    quantize: Quantize | None
    page_size: int | None
    num_pages: int | None
    sharding: NamedSharding | None
    value_dim: int | None
    values_in_keys: bool


_reported_lengths = jax.jit(last_step.reported_lengths)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KVCache:
    """The keys and values of a batch of sequences, each with its own length. Make one with `create`.

    It is an immutable pytree, meant to be donated and carried through `lax.scan`. A derived cache may share
    storage with its parent, so donating one consumes both; `jax.tree.map(jnp.copy, cache)` keeps a branch.
    """

    _state: State
    _spec: Spec = dataclasses.field(metadata={"static": True})
    # Zeros if bfloat16 is stored as integers, or else None. Integers have no tangent, so this array's tangent
    # stands in for theirs, and a derivative from one call's keys to a later call's output is not a silent 0.
    _tangent_carrier: Array | None = None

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
        value_dim: int | None = None,
        values_in_keys: bool = False,
    ) -> "KVCache":
        """An empty cache of `batch_size` rows that hold `capacity` tokens each.

        Args:
            dtype: The dtype of the queries, keys and values: float32, bfloat16 or float16.
            num_layers: Stacks that many layers; `attend` then takes `layer=`.
            ring: Keeps each row's last `capacity` tokens instead of overflowing.
            quantize: Stores 8 bits a number, with one scale for each token and head.
            page_size: Makes the rows draw pages of this many tokens from one pool, and share them.
            num_pages: The pool's size. By default there are enough for every row to be full.
            sharding: Splits the rows or heads of `[B, capacity, K, D]` over a mesh. With more devices than
                heads, each device holds a copy of one head.
            value_dim: The width of the values, and so of the output. The default is `head_dim`.
            values_in_keys: The values are the keys' first `value_dim` features, and are stored once (MLA).
        """
        batch_size = checks.size("batch_size", batch_size)
        given = Spec(
            capacity,
            num_kv_heads,
            head_dim,
            checks.float_dtype("dtype", dtype),
            num_layers,
            ring,
            quantize,
            page_size,
            num_pages,
            sharding,
            head_dim if value_dim is None else value_dim,
            values_in_keys,
        )
        spec = checked(given, batch_size)
        state = programs.allocate(spec, batch_size)
        return cls(state, spec, new_carrier(state))

    @property
    def batch_size(self) -> int:
        """The number of rows."""
        return self._state.metadata.lengths.shape[-2]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the queries, keys and values, however they are stored."""
        return self._spec.dtype

    @property
    def capacity(self) -> int:
        """The number of tokens that a row holds."""
        return self._spec.capacity

    @property
    def num_layers(self) -> int | None:
        """The number of stacked layers, or None if the cache is not stacked."""
        return self._spec.num_layers

    @property
    def num_kv_heads(self) -> int:
        """The number of key/value heads."""
        return self._spec.num_kv_heads

    @property
    def head_dim(self) -> int:
        """The width of a query or a key."""
        return self._spec.head_dim

    @property
    def value_dim(self) -> int:
        """The width of a value, and so of the output."""
        return self._spec.value_dim

    @property
    def page_size(self) -> int | None:
        """The tokens that a page holds, or None if the cache is not paged."""
        return self._spec.page_size

    @property
    def ring(self) -> bool:
        """Whether a full row overwrites its oldest tokens."""
        return self._spec.ring

    @property
    def quantize(self) -> Quantize | None:
        """The 8-bit format that tokens are stored in, or None."""
        return self._spec.quantize

    @property
    def lengths(self) -> Array:
        """int32 `[B]`: the tokens that each row has taken. It keeps counting in a ring.

        Of stacked layers it reports the last that stores tokens, so it holds still during a step.
        """
        metadata = self._state.metadata
        if self._spec.layers == 1:
            return metadata.lengths[..., 0]
        return _reported_lengths(metadata.lengths, metadata.overflowed, metadata.last_step)

    @property
    def overflowed(self) -> Array:
        """bool `[B]`: the rows refused under `jit`, and frozen until `reset`, `resume` or `put`."""
        return self._state.metadata.frozen

    @property
    def nbytes(self) -> int:
        """The size of the cache's arrays, in bytes."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._state))

    @property
    def free_pages(self) -> Array | None:
        """int32 scalar: the pages left in the pool, or None if the cache is not paged."""
        pool = self._state.metadata.pool
        return None if pool is None else pool.free_count[..., 0]

    def positions(
        self,
        mask_or_count: Values,
        *,
        chunk_mask: ArrayLike | None = None,
        cu_seqlens: Values | None = None,
        layer: ArrayLike | None = None,
    ) -> Array:
        """int32 `[B, T]`: the position that each real new token will get, and 0 at padding.

        That is its row's length, plus its rank in the chunk or its depth in a tree. With `cu_seqlens`,
        pass the count `N` of packed tokens, and get `[1, N]`. `layer` names a stacked layer to count in.
        """
        if np.ndim(mask_or_count) == 0:
            mask = None
            tokens = checks.size("the count of tokens", mask_or_count, least=0, most=LARGEST_SIZE)
        else:
            mask = checks.mask(mask_or_count, self.batch_size if cu_seqlens is None else "B", "T")
            tokens = mask.shape[1]
        shape = self.batch_size if cu_seqlens is None else 1, tokens
        chunk = Chunk.create(shape, self.batch_size, mask=mask, chunk_mask=chunk_mask, cu_seqlens=cu_seqlens)
        lengths = lengths_before(self, chunk) if layer is None else lengths_in_layer(self, layer)
        return programs.positions(self._spec, chunk, lengths)

    def read(self, layer: ArrayLike | None = None) -> tuple[Array, Array]:
        """A layer's keys and values, each `[B, capacity, K, dim]`: oldest first, then zeros."""
        return tie_to_tokens(self, programs.read(self._spec, state_of(self), self._spec.layer_index(layer)))

    def append(
        self,
        key: ArrayLike,
        value: ArrayLike | None,
        *,
        mask: ArrayLike | None = None,
        layer: ArrayLike | None = None,
        cu_seqlens: Values | None = None,
    ) -> "KVCache":
        """Stores the real tokens as `attend` does, with the same arguments, but attends to nothing."""
        spec = self._spec
        before = state_of(self)
        index = self._spec.layer_index(layer)
        key, value = spec.checked_tokens(key, value, ("B", "T"))
        chunk = Chunk.create(key.shape, self.batch_size, mask=mask, cu_seqlens=cu_seqlens)
        if not chunk.tokens:
            return self
        cache, (key, value) = carry_tangents(self, (key, value))
        after = with_state(cache, programs.append(spec, before, index, chunk, key, value))
        raise_if_refused(self, after, chunk)
        return after

    def keep(self, mask: Values, *, real: Values | None = None) -> "KVCache":
        """Of each row's last `T` tokens, keeps those marked in bool `[B, T]`, in order, in all layers.

        Args:
            real: The `mask` of the step that wrote those tokens. The marks then line up with that step's
                columns, wherever its padding was.

        Raises:
            ValueError: The marks reach a step's padding and `real` is missing, or they would move keys that a
                layer has rotated. Under `jit` the row is flagged instead, and keeps its tokens.
            CacheOverflowError: No page is free to copy a shared page to.
        """
        mask = checks.array("mask (a mark for each token, not indices)", mask, "bool", (self.batch_size, "T"))
        if real is not None:
            real = checks.array("real", real, "bool int float", mask.shape)
        step = Chunk.create(mask.shape, self.batch_size, mask=real)
        if not step.tokens:
            return self
        state, refusals = programs.keep(self._spec, state_of(self), mask, step)
        if not checks.is_traced(state):
            jax.tree.map(checks.on_host, refusals).raise_if_any()
        return with_state(self, state)

    def reset(self, rows: Values | None = None) -> "KVCache":
        """Empties the rows marked in bool `[B]`, or all."""
        return with_metadata(self, row_ops.reset, self._checked_marks(rows))

    def resume(self, rows: Values | None = None) -> "KVCache":
        """Clears `overflowed` in the rows marked in bool `[B]`, or all, and keeps their tokens."""
        return with_metadata(self, row_ops.resume, self._checked_marks(rows))

    def rewind(self, n: Values) -> "KVCache":
        """Forgets each row's last `n` tokens (an int, or int32 `[B]`), at most all of them."""
        return with_metadata(self, row_ops.rewind, checks.integers("n", n, (), (self.batch_size,), least=0))

    def take(self, indices: Values) -> "KVCache":
        """A cache whose row `i` is row `indices[i]`: reorder, drop or fork. Forks share pages."""
        indices = self._checked_indices(indices, "rows")
        self._spec.check_rows(len(indices))
        stored, metadata, offsets = with_metadata(self, row_ops.take, indices)._state
        if not self._spec.page_size:
            stored = programs.select(self._spec, stored, indices)
        if offsets is not None:
            offsets = programs.select(self._spec, offsets, indices)
        taken = State(stored, metadata, offsets)
        return KVCache(taken, self._spec, tie_to_tokens(self, new_carrier(taken)))

    def put(self, indices: Values, other: "KVCache") -> "KVCache":
        """Copies row `i` of `other` over row `indices[i]`. Heads must match; kind and capacity may differ."""
        if not isinstance(other, KVCache):
            raise TypeError(f"other must be a KVCache, got {type(other).__name__}.")
        for name in ("num_kv_heads", "head_dim", "value_dim", "values_in_keys", "layers"):
            if (ours := getattr(self._spec, name)) != (theirs := getattr(other._spec, name)):
                raise ValueError(f"other must match this cache in {name}: it has {theirs}, not {ours}.")
        target = state_of(self)
        source = self._state_on_own_devices(other)
        indices = self._checked_indices(indices, other.batch_size)
        known = checks.concrete(indices)
        if known is not None and len(set(known)) < len(known):
            raise ValueError(f"indices must name each row at most once, got {known.tolist()}.")
        new, refused = programs.put(self._spec, target, indices, other._spec, source)
        if (refused := checks.concrete(refused)) is not None and refused.any():
            row = int(refused.argmax())
            hint = " Once it has evicted tokens, a ring fits only another ring." * other._spec.ring
            raise CacheOverflowError(
                f"Row {row} of other, at length {checks.on_host(other.lengths)[row]}, does not fit "
                f"{_describe_room(self)}.{hint}"
            )
        # The tangents of the other's tokens may have to pass through any float array of the new cache.
        after = with_state(self, new)
        return jax.tree.map(lambda leaf: tie_to_tokens(other, leaf) if _is_float(leaf) else leaf, after)

    def __repr__(self) -> str:
        options = description.options_of(self._spec)
        shape = list(getattr(self._state.metadata.lengths, "shape", ()))  # A pytree may hold any leaves.
        rows = shape[-2] if len(shape) > 1 else "?"
        given = ", ".join(f"{name}={value}" for name, value in options.items() if value not in (None, False))
        return f"KVCache(batch_size={rows}, {given})"

    def __getstate__(self) -> object:
        from jax_kv.cache import pickling  # Saving is built on this class.

        return pickling.pack(self)

    def __setstate__(self, packed: object) -> None:
        from jax_kv.cache import pickling

        vars(self).update(pickling.unpack(packed))

    # A copy stays in this process, so it need not go the way of a pickle.
    def __copy__(self) -> "KVCache":
        return dataclasses.replace(self)

    def __deepcopy__(self, memo: dict[int, object]) -> "KVCache":
        return jax.tree.map(lambda leaf: copy.deepcopy(leaf, memo), self)

    def _state_on_own_devices(self, other: "KVCache") -> State:
        """The arrays of `other`, on this cache's devices, so that one program can read both caches."""
        ours, theirs = (cache._spec.sharding and cache._spec.sharding.mesh for cache in (self, other))
        if ours == theirs or checks.is_traced(self, other):
            return state_of(other)
        return jax.device_put(
            state_of(other), NamedSharding(ours, P()) if ours else self._state.storage.data.sharding
        )

    def _checked_marks(self, rows: Values | None) -> Array:
        if rows is None:
            rows = np.ones(self.batch_size, bool)
        return checks.array("rows (a mark for each row, not indices)", rows, "bool", (self.batch_size,))

    def _checked_indices(self, indices: Values, count: int | str) -> Array:
        if not checks.is_traced(indices) and np.size(indices) == 0:
            raise ValueError("indices must name at least one row.")
        return checks.integers("indices", indices, (count,), least=0, below=self.batch_size)


# For the rest of the package. These are functions, so that the class has only public members.


def spec_of(cache: KVCache) -> Spec:
    return cache._spec


def state_of(cache: KVCache) -> State:
    """The cache's arrays. Raises if a caller has sliced or stacked them so that they no longer agree."""
    spec = cache._spec
    stored, metadata, _ = cache._state
    pool = metadata.pool
    rows = metadata.lengths.shape[:1]
    whole = metadata.lengths.shape == (*rows, spec.layers) and len(stored.data) == (spec.num_pages or rows[0])
    if whole and pool is not None:  # Traced rows that are out of order are frozen instead.
        order = checks.concrete(pool.rows) if isinstance(pool.rows, Array | np.ndarray) else None
        whole = pool.free_count.shape == (1,) and (order is None or np.array_equal(order, range(rows[0])))
    if not whole:
        shared = " The rows of a paged cache share one pool, so its arrays have no common row axis."
        pages = "" if pool is None else shared
        raise ValueError(
            f"This cache's arrays were sliced or stacked.{pages} Select rows with take(), stack layers with "
            "num_layers=, and call a stack of caches under vmap."
        )
    return cache._state


def lengths_in_layer(cache: KVCache, layer: ArrayLike | None) -> Array:
    """int32 `[B]`, for a caller's `layer` argument."""
    return jnp.take(state_of(cache).metadata.lengths, cache._spec.layer_index(layer), axis=1, mode="clip")


def lengths_before(cache: KVCache, chunk: Chunk) -> Array:
    """`KVCache.lengths`, for a caller who says which tokens come next."""
    if cache._spec.layers == 1:
        return cache.lengths
    return programs.lengths_before(cache._spec, state_of(cache).metadata, chunk)


def with_state(cache: KVCache, state: State) -> KVCache:
    return dataclasses.replace(cache, _state=state)


def new_carrier(state: State) -> Array | None:
    """`KVCache._tangent_carrier` for these arrays. It has the shape and the placement of their lengths."""
    lengths = state.metadata.lengths
    if getattr(state.storage.data, "dtype", None) != np.uint16:
        return None
    if isinstance(lengths, jax.ShapeDtypeStruct):
        return lengths.update(dtype=np.float32)
    return (lengths - lengths).astype(np.float32)  # `zeros_like` would trip JAX's transfer guard.


def carry_tangents(cache: KVCache, tokens: Tree) -> tuple[KVCache, Tree]:
    """Before a write: moves the tangents of the new keys and values to the cache's carrier, if it has one."""
    if cache._tangent_carrier is None:
        return cache, tokens
    carrier = derivatives.tied(cache._tangent_carrier, tokens, BF16_AS_INTEGERS)
    return dataclasses.replace(cache, _tangent_carrier=carrier), lax.stop_gradient(tokens)


def tie_to_tokens(cache: KVCache, results: Tree) -> Tree:
    """Float arrays that were computed from the cache's tokens, tied to its carrier if it has one."""
    return derivatives.tied(results, cache._tangent_carrier, BF16_AS_INTEGERS)


def _is_float(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def with_metadata(cache: KVCache, operation: Callable[..., CacheMetadata], argument: object) -> KVCache:
    """Applies an operation of `rows.py`. Storage stays out of the compiled call, which would copy it."""
    before = state_of(cache)
    metadata = programs.update_metadata(cache._spec, operation, before.metadata, argument)
    return with_state(cache, before._replace(metadata=metadata))


def raise_if_refused(before: KVCache, after: KVCache, chunk: Chunk, stores: bool = True) -> None:
    """Turns the flags of a compiled step into an error, unless the caller is being traced too."""
    if checks.is_traced(after) or not (flags := checks.on_host(after.overflowed)).any():
        return
    counts = checks.on_host(jax.tree.map(checks.on_host, chunk).counts)
    refused = np.flatnonzero(flags & (counts > 0))
    if not refused.size:
        return
    row = refused[0]
    if checks.on_host(before.overflowed)[row]:
        cause = "it is frozen by an earlier overflow. Call resume(), reset() or put() first"
    elif before.ring and stores and int(checks.on_host(before.lengths)[row]) + counts[row] > LONGEST_ROW:
        cause = f"a ring counts at most {LONGEST_ROW:,} tokens. reset() the row"
    elif before.ring:
        cause = (
            "their window reaches a key that was evicted. Use a smaller window (dropping n tokens with "
            "rewind or keep, or n + 1 queries that only read, need capacity >= window + n), or reset() the "
            "row"
        )
    else:
        cause = (
            f"they do not fit {_describe_room(before)}. Make room with rewind() or reset(), or use a larger "
            "cache"
        )
    action = f"take {counts[row]} more tokens" if stores else f"serve {counts[row]} queries"
    raise CacheOverflowError(
        f"Row {row}, at length {checks.on_host(before.lengths)[row]}, cannot {action}: {cause}."
    )


def _describe_room(cache: KVCache) -> str:
    if cache.free_pages is None or checks.is_traced(cache):
        return f"capacity {cache.capacity}"
    return f"capacity {cache.capacity} with {cache.free_pages} free pages of {cache._spec.page_size} tokens"
