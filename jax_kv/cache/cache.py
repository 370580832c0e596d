"""`KVCache`: the public face of the cache. It checks arguments and leaves the work to `programs.py`."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, export, lax
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from jax_kv import checks, derivatives
from jax_kv.cache import programs, refusals
from jax_kv.cache import rows as row_ops
from jax_kv.cache.chunk import Chunk
from jax_kv.cache.pages import Pool
from jax_kv.cache.programs import Argument, RowOperation
from jax_kv.cache.quantize import BF16_AS_INTEGERS, Encoded
from jax_kv.cache.spec import LARGEST_SIZE, Quantize, Spec, normalise
from jax_kv.cache.state import CacheMetadata, State
from jax_kv.cache.writer import Writer
from jax_kv.checks import Values
from jax_kv.derivatives import Tree

_infer_lengths = jax.jit(CacheMetadata.infer_lengths)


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

        Raises:
            ValueError: A size is above 2^29, or the options do not combine, as `ring` and `page_size` do not.
            MemoryError: The cache does not fit the device.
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
        spec = normalise(given, batch_size)
        return from_state(spec, programs.allocate(spec, batch_size))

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
    def lengths(self) -> Int[Array, " B"]:
        """The tokens that each row has taken. It keeps counting in a ring.

        Of stacked layers it reports the last that stores tokens, so it holds still during a step. While a row
        has had only one step, an empty last layer may just be waiting its turn, so the length is 0 until the
        next write.
        """
        metadata = self._state.metadata
        if self._spec.layers == 1:
            return metadata.lengths[..., 0]
        return _infer_lengths(metadata)

    @property
    def overflowed(self) -> Bool[Array, " B"]:
        """The rows refused under `jit`, and frozen until `reset`, `resume` or `put`."""
        return self._state.metadata.frozen

    @property
    def nbytes(self) -> int:
        """The size of the cache's arrays in bytes, each counted once however it is sharded.

        It includes spare slots, the padding of `head_dim`, and the copies of a head.
        """
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._state))

    @property
    def free_pages(self) -> Int[Array, ""] | None:
        """The pages left in the pool, or None if the cache is not paged."""
        pool = self._state.metadata.pool
        return None if pool is None else pool.free_count[..., 0]

    def positions(
        self,
        mask_or_count: Shaped[ArrayLike, "B T"] | Values,
        *,
        chunk_mask: Bool[ArrayLike, "B T T"] | None = None,
        cu_seqlens: Int[ArrayLike, " B+1"] | Values | None = None,
        layer: Int[ArrayLike, ""] | None = None,
    ) -> Int[Array, "B T"]:
        """The position that each real new token will get, and 0 at padding.

        That is its row's length, plus its rank in the chunk or its depth in a tree. With `cu_seqlens`,
        pass the count `N` of packed tokens, and get `[1, N]`. `layer` names a stacked layer to count in.
        Without it, a row whose only step has not reached the last layer counts from 0 if that step was of
        this size.
        """
        if np.ndim(mask_or_count) == 0:
            mask = None
            tokens = checks.size("the count of tokens", mask_or_count, least=0, most=LARGEST_SIZE)
        else:
            mask = checks.mask(mask_or_count, self.batch_size if cu_seqlens is None else "B", "T")
            tokens = mask.shape[1]
        shape = self.batch_size if cu_seqlens is None else 1, tokens
        chunk = Chunk.create(shape, self.batch_size, mask=mask, chunk_mask=chunk_mask, cu_seqlens=cu_seqlens)
        if layer is not None:
            lengths = state_of(self).metadata.lengths_in(self._spec.layer_index(layer))
        elif self._spec.layers == 1:
            lengths = self.lengths
        else:
            lengths = programs.infer_lengths(self._spec, state_of(self).metadata, chunk)
        return programs.positions(self._spec, chunk, lengths)

    def read(
        self, layer: Int[ArrayLike, ""] | None = None
    ) -> tuple[Float[Array, "B capacity K D"], Float[Array, "B capacity K value_dim"]]:
        """A layer's keys and values: oldest first, then zeros."""
        return tie_to_tokens(self, programs.read(self._spec, state_of(self), self._spec.layer_index(layer)))

    def append(
        self,
        key: Float[ArrayLike, "B T K D"],
        value: Float[ArrayLike, "B T K value_dim"] | None,
        *,
        mask: Shaped[ArrayLike, "B T"] | None = None,
        layer: Int[ArrayLike, ""] | None = None,
        cu_seqlens: Int[ArrayLike, " B+1"] | Values | None = None,
    ) -> "KVCache":
        """Stores the real tokens as `attend` does, with the same arguments, but attends to nothing."""
        spec = self._spec
        before = state_of(self)
        index = self._spec.layer_index(layer)
        key, value = spec.check_tokens(key, value, ("B", "T"))
        chunk = Chunk.create(key.shape, self.batch_size, mask=mask, cu_seqlens=cu_seqlens)
        if not chunk.tokens:
            return self
        cache, (key, value) = carry_tangents(self, (key, value))
        writer = _choose_writer(spec, before, key)
        after = with_state(cache, programs.append(writer, spec, before, index, chunk, key, value))
        refusals.raise_if_refused(self, after, chunk)
        return after

    def keep(
        self, mask: Bool[ArrayLike, "B T"] | Values, *, real: Shaped[ArrayLike, "B T"] | Values | None = None
    ) -> "KVCache":
        """Of each row's last `T` tokens, keeps the marked ones, in order, in all layers.

        Args:
            real: The `mask` of the step that wrote those tokens. The marks then line up with that step's
                columns, wherever its padding was. Without it, the marks end at the row's last token, and
                any before its first are ignored.

        Raises:
            ValueError: The marks reach a step's padding and `real` is missing, or they would move keys that a
                layer has rotated. Under `jit` the row is flagged instead, and keeps its tokens. A layer
                that was given `positions=` for its last chunk turns the second refusal off.
            CacheOverflowError: No page is free to copy a shared page to.
        """
        mask = checks.array("mask (a mark for each token, not indices)", mask, "bool", (self.batch_size, "T"))
        if real is not None:
            real = checks.array("real", real, "bool int float", mask.shape)
        step = Chunk.create(mask.shape, self.batch_size, mask=real)
        if not step.tokens:
            return self
        before = state_of(self)
        writer = _choose_writer(self._spec, before, mask)
        state, refused = programs.keep(writer, self._spec, before, mask, step)
        if not checks.is_traced(state):
            refusals.raise_if_not_kept(refused)
        return with_state(self, state)

    def reset(self, rows: Bool[ArrayLike, " B"] | Values | None = None) -> "KVCache":
        """Empties the marked rows, or all."""
        return update_metadata(self, row_ops.reset, self._check_marks(rows))

    def resume(self, rows: Bool[ArrayLike, " B"] | Values | None = None) -> "KVCache":
        """Clears `overflowed` in the marked rows, or all, and keeps their tokens.

        A row that one layer refused is frozen in all. This takes that step back from the layers that began it
        at the same length and stored it. If a call that only reads was refused after every layer had stored,
        all keep the tokens.
        """
        return update_metadata(self, row_ops.resume, self._check_marks(rows))

    def rewind(self, n: Int[ArrayLike, "*B"] | Values) -> "KVCache":
        """Forgets each row's last `n` tokens, at most all of them."""
        n = checks.integers("n", n, (), (self.batch_size,), least=0)
        return update_metadata(self, row_ops.rewind, n)

    def take(self, indices: Int[ArrayLike, " rows"] | Values) -> "KVCache":
        """A cache whose row `i` is row `indices[i]`: reorder, drop or fork. Forks share pages.

        Rows keep their `overflowed`. Use this rather than indexing each leaf: a paged cache that was so
        indexed raises, or under `jit` is frozen for good.
        """
        indices = self._check_indices(indices, "rows")
        self._spec.check_rows(len(indices))
        taken = programs.take(self._spec, state_of(self), indices)
        return KVCache(taken, self._spec, tie_to_tokens(self, _make_carrier(taken)))

    def put(self, indices: Int[ArrayLike, " rows"] | Values, other: "KVCache") -> "KVCache":
        """Copies row `i` of `other` over row `indices[i]`. Heads must match; kind and capacity may differ.

        Rows bring their `overflowed` with them, and no index may be repeated.
        """
        if not isinstance(other, KVCache):
            raise TypeError(f"other must be a KVCache, got {type(other).__name__}.")
        for name in ("num_kv_heads", "head_dim", "value_dim", "values_in_keys", "layers"):
            ours = getattr(self._spec, name)
            theirs = getattr(other._spec, name)
            if ours != theirs:
                raise ValueError(f"other must match this cache in {name}: it has {theirs}, not {ours}.")
        target = state_of(self)
        source = self._fetch_state(other)
        indices = self._check_indices(indices, other.batch_size)
        known = checks.concrete(indices)
        if known is not None and len(set(known)) < len(known):
            raise ValueError(f"indices must name each row at most once, got {known.tolist()}.")
        new, refused = programs.put(self._spec, target, indices, other._spec, source)
        refusals.raise_if_not_put(self, other, refused)
        # The tangents of the other's tokens may have to pass through any float array of the new cache.
        after = with_state(self, new)
        return jax.tree.map(lambda leaf: tie_to_tokens(other, leaf) if _is_float(leaf) else leaf, after)

    def __repr__(self) -> str:
        options = self._spec.to_options()
        shape = list(getattr(self._state.metadata.lengths, "shape", ()))  # A pytree may hold any leaves.
        rows = shape[-2] if len(shape) > 1 else "?"
        given = ", ".join(f"{name}={value}" for name, value in options.items() if value not in (None, False))
        return f"KVCache(batch_size={rows}, {given})"

    def __getstate__(self) -> object:
        from jax_kv.cache import save  # That module is built on this class.

        return save.to_pickled(self)

    def __setstate__(self, pickled: object) -> None:
        from jax_kv.cache import save

        vars(self).update(save.from_pickled(pickled))

    # A copy stays in this process, so it need not go the way of a pickle.
    def __copy__(self) -> "KVCache":
        return dataclasses.replace(self)

    def __deepcopy__(self, memo: dict[int, object]) -> "KVCache":
        return jax.tree.map(lambda leaf: copy.deepcopy(leaf, memo), self)

    def _fetch_state(self, other: "KVCache") -> State:
        """The arrays of `other`, on this cache's devices, so that one program can read both caches."""
        state = state_of(other)
        mesh = self._spec.mesh
        if mesh == other._spec.mesh or checks.is_traced(self, other):
            return state
        return jax.device_put(state, NamedSharding(mesh, P()) if mesh else self._state.storage.data.sharding)

    def _check_marks(self, rows: Values | None) -> Array:
        if rows is None:
            rows = np.ones(self.batch_size, bool)
        return checks.array("rows (a mark for each row, not indices)", rows, "bool", (self.batch_size,))

    def _check_indices(self, indices: Values, count: int | str) -> Array:
        if not checks.is_traced(indices) and np.size(indices) == 0:
            raise ValueError("indices must name at least one row.")
        return checks.integers("indices", indices, (count,), least=0, below=self.batch_size)


# The rest of the package reaches the fields through these functions, so that the class has only public names.


def spec_of(cache: KVCache) -> Spec:
    return cache._spec


def state_of(cache: KVCache) -> State:
    """The cache's arrays. Raises if a caller has sliced or stacked them."""
    cache._state.check_whole(cache._spec)
    return cache._state


def from_state(spec: Spec, state: State) -> KVCache:
    return KVCache(state, spec, _make_carrier(state))


def with_state(cache: KVCache, state: State) -> KVCache:
    return dataclasses.replace(cache, _state=state)


def update_metadata(cache: KVCache, operation: RowOperation[Argument], argument: Argument) -> KVCache:
    """Applies an operation of `rows.py` that moves no token."""
    state = state_of(cache)
    metadata = programs.update_metadata(cache._spec, operation, state.metadata, argument)
    return with_state(cache, state._replace(metadata=metadata))


def carry_tangents(cache: KVCache, tokens: Tree) -> tuple[KVCache, Tree]:
    """Before a write: moves the tangents of the new keys and values to the cache's carrier, if it has one."""
    if cache._tangent_carrier is None:
        return cache, tokens
    carrier = derivatives.tie(cache._tangent_carrier, tokens, BF16_AS_INTEGERS)
    return dataclasses.replace(cache, _tangent_carrier=carrier), lax.stop_gradient(tokens)


def tie_to_tokens(cache: KVCache, results: Tree) -> Tree:
    """Float arrays that were computed from the cache's tokens, tied to its carrier if it has one."""
    return derivatives.tie(results, cache._tangent_carrier, BF16_AS_INTEGERS)


def _choose_writer(spec: Spec, state: State, operand: Array) -> Writer:
    from jax_kv.backends import dispatch  # The back ends are built on this package.

    return dispatch.choose_writer(spec, state, operand)


def _make_carrier(state: State) -> Array | None:
    """`KVCache._tangent_carrier` for these arrays. It has the shape and the placement of their lengths."""
    lengths = state.metadata.lengths
    if getattr(state.storage.data, "dtype", None) != np.uint16:
        return None
    if isinstance(lengths, jax.ShapeDtypeStruct):
        return lengths.update(dtype=np.float32)
    return (lengths - lengths).astype(np.float32)  # `zeros_like` would trip JAX's transfer guard.


def _is_float(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _register_for_export() -> None:
    """Lets `jax.export` serialise the pytree. Exported programs hold these names."""
    export.register_pytree_node_serialization(
        KVCache,
        serialized_name="jax_kv.KVCache",
        serialize_auxdata=lambda static: Spec.to_json(*static).encode(),
        deserialize_auxdata=lambda text: (Spec.from_json(text),),
        from_children=lambda static, children: KVCache(children[0], static[0], children[1]),
    )
    parts = {"state": State, "storage": Encoded, "metadata": CacheMetadata, "pool": Pool}
    for name, part in parts.items():
        export.register_namedtuple_serialization(part, serialized_name=f"jax_kv.KVCache.{name}")


_register_for_export()
