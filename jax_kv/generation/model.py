"""What generation needs of a model, and its call as a function of flat lists of arrays."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Wrapped
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Bool, Float, Int

from jax_kv.cache import KVCache
from jax_kv.cache.stepping import lengths_between_steps

Cache = TypeVar("Cache")  # A `KVCache`, or any pytree of them and of other arrays for each row.
AnyArray = Array | np.ndarray  # On a device or on the host.

KEPT_MODELS = 256  # Bounds the structures whose traces and programs are kept.


class Model(Protocol[Cache]):
    """What `generate`, `stream` and `rollout` need of a model, which must also be a pytree."""

    def init_cache(self, batch_size: int, capacity: int, /) -> Cache: ...

    # The second result is the new cache. Typed as `Cache`, it makes mypy refuse a `Decoder` with its cache.
    def __call__(
        self, tokens: Int[Array, "B T"], cache: Cache, /, *, mask: Bool[Array, "B T"], last_only: bool
    ) -> tuple[Float[Array, "B 1 vocab"], object]: ...


@dataclasses.dataclass(frozen=True)
class Structure:
    """A model and its cache without their arrays: the model's `weights`, and the cache's `buffers`.

    Generation passes both as flat lists, so that a step walks no pytree.

    The buffers outside every `KVCache`, such as a recurrent layer's, are the *extras*. They cannot be
    rewound, so a row's extras change only in a step that the row takes.
    """

    model_tree: PyTreeDef
    constants: tuple[Hashable, ...]  # The model's leaves, with None in each array's place.
    cache_tree: PyTreeDef
    extra_axes: tuple[tuple[int, int], ...]  # For each of the extras: its index, and its axis of rows.

    def caches(self, buffers: Sequence[AnyArray]) -> list[KVCache]:
        return list_kv_caches(self.cache_tree.unflatten(buffers))

    def forward(
        self, weights: list[Array], buffers: list[Array], tokens: Array, mask: Array
    ) -> tuple[Array, Array, list[Array]]:
        """Appends tokens. Gives the last logits `[B, vocab]`, which rows overflowed, and the new buffers."""
        arrays = iter(weights)
        model = self.model_tree.unflatten([next(arrays) if leaf is None else leaf for leaf in self.constants])
        logits, cache = model(tokens, self.cache_tree.unflatten(buffers), mask=mask, last_only=True)
        if logits.ndim != 3 or logits.shape[:2] != (len(tokens), 1):
            raise ValueError(
                f"With last_only=True the model gave logits of shape {logits.shape}; expected "
                f"({len(tokens)}, 1, vocab), for each row's last real token."
            )
        caches = list_kv_caches(cache)
        passed = {*map(id, buffers)}
        # A `KVCache` made only of the buffers that were passed in has not been updated.
        stale = any(passed.issuperset(map(id, jax.tree.leaves(kv_cache))) for kv_cache in caches)
        if stale or jax.tree.structure(cache) != self.cache_tree:
            raise ValueError(
                "The model did not return its updated cache; expected (logits, cache), with every KVCache "
                "that its attention layers returned, in the structure that was passed."
            )
        overflowed = functools.reduce(jnp.logical_or, [kv_cache.overflowed for kv_cache in caches])
        updated = jax.tree.leaves(cache)
        if self.extra_axes:
            updated = self.revert_extras(updated, self.select_extras(buffers), overflowed | ~mask.any(axis=1))
        return logits[:, 0].astype(jnp.float32), overflowed, updated

    def select_extras(self, buffers: list[Array]) -> list[Array]:
        return [buffers[index] for index, _ in self.extra_axes]

    def revert_extras(self, buffers: list[Array], earlier: list[Array], rows: Array) -> list[Array]:
        """Puts the `earlier` extras back in the marked rows."""
        buffers = list(buffers)
        for (index, axis), old in zip(self.extra_axes, earlier, strict=True):
            shape = [-1 if each == axis else 1 for each in range(old.ndim)]
            buffers[index] = jnp.where(rows.reshape(shape), old.astype(buffers[index].dtype), buffers[index])
        return buffers

    def rewind(self, buffers: list[Array], lengths: Sequence[Array], frozen: Array | None) -> list[Array]:
        """Takes each `KVCache` back to its `lengths`. Only the rows marked in `frozen` stay `overflowed`."""
        targets = iter(lengths)

        def rewind_node(node: object) -> object:
            if not isinstance(node, KVCache):
                return node
            cache = node.resume()
            cache = cache.rewind(jnp.maximum(lengths_between_steps(cache) - next(targets), 0))
            # Rewinding by a negative traced count sets the row's `overflowed`, and changes nothing else.
            return cache if frozen is None else cache.rewind(-frozen.astype(jnp.int32))

        cache = jax.tree.map(rewind_node, self.cache_tree.unflatten(buffers), is_leaf=_is_kv_cache)
        return jax.tree.leaves(cache)


@functools.lru_cache(maxsize=KEPT_MODELS)
def jit_forward(structure: Structure) -> Wrapped:
    """One jitted function for each structure, so that every program shares the model's trace for a shape."""
    return jax.jit(structure.forward)


def trace_vocab_size(
    structure: Structure, weights: list[Array], buffers: list[Array], tokens: AnyArray, mask: AnyArray
) -> int:
    """The width of the logits. Pass one token for each row, and decoding reuses the trace."""
    logits, _, _ = jax.eval_shape(jit_forward(structure), weights, buffers, tokens, mask)
    return logits.shape[1]


def flatten(model: Model, cache: object, batch: int) -> tuple[Structure, list[Array], list[Array]]:
    """The structure, the weights and the buffers. This is the one walk over the model that a call makes."""
    leaves, model_tree = jax.tree.flatten(model)
    if jax.tree_util.treedef_is_leaf(model_tree) and leaves:
        raise TypeError(
            f"model is a {type(model).__name__}, which is not a pytree, so its weights would be compiled in "
            "as constants. Use an nnx.Module, or hold the weights in a flax.struct.dataclass."
        )
    buffers, cache_tree = jax.tree.flatten(cache)
    _check_cache(cache, buffers, batch)
    constants = tuple(None if is_array(leaf) else leaf for leaf in leaves)
    structure = Structure(model_tree, constants, cache_tree, _find_state_axes(model, cache))
    return structure, [leaf for leaf in leaves if is_array(leaf)], buffers


def list_kv_caches(cache: object) -> list[KVCache]:
    """Every `KVCache` in a model's cache, which may be one or any pytree of them."""
    return [node for node in jax.tree.leaves(cache, is_leaf=_is_kv_cache) if _is_kv_cache(node)]


def find_context(model: Model, cache: object) -> int | None:
    """The most tokens that the model takes in a row of this cache, or of the default cache if it is None."""
    if list_kv_caches(cache) and hasattr(model, "max_length_in"):
        return model.max_length_in(cache)
    return getattr(model, "max_length", None)


def check_model(model: object) -> None:
    if not callable(model) or not hasattr(model, "init_cache"):
        raise TypeError(
            f"model is a {type(model).__name__}; expected a model with init_cache(batch_size, capacity) that "
            "is called as model(tokens, cache, mask=..., last_only=...), such as load_model gives."
        )


def is_array(leaf: object) -> bool:
    return isinstance(leaf, Array | np.ndarray | np.generic)


def _is_kv_cache(node: object) -> bool:
    return isinstance(node, KVCache)


def _find_state_axes(model: Model, cache: object) -> tuple[tuple[int, int], ...]:
    """An array's axis of rows is the one that doubles when `init_cache` makes twice the rows."""
    extras = _list_extras(cache)
    if not extras:
        return ()
    first = list_kv_caches(cache)[0]

    def list_new_state(rows: int) -> dict[str, tuple[int, ...]]:
        return _list_extras(jax.eval_shape(lambda: model.init_cache(rows, first.capacity)))

    single = list_new_state(first.batch_size)
    double = list_new_state(2 * first.batch_size)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(cache)]
    found = []
    for path, shape in extras.items():
        sizes = zip(shape, single.get(path, ()), double.get(path, ()), strict=False)
        axes = [
            axis for axis, (size, one, two) in enumerate(sizes) if size == first.batch_size and one != two
        ]
        if len(axes) != 1:
            raise ValueError(
                f"cache{path} has shape {list(shape)}; outside a KVCache, expected an array that "
                f"model.init_cache makes with one axis for the {first.batch_size} rows, so that a row can "
                "end alone. Give it that axis, or keep a constant in the model."
            )
        found.append((paths.index(path), axes[0]))
    return tuple(found)


def _list_extras(cache: object) -> dict[str, tuple[int, ...]]:
    """The path and shape of each leaf outside every `KVCache`."""
    nodes = jax.tree.leaves_with_path(cache, is_leaf=_is_kv_cache)
    return {jax.tree_util.keystr(path): np.shape(node) for path, node in nodes if not _is_kv_cache(node)}


def _check_cache(cache: object, buffers: list[object], batch: int) -> None:
    if not list_kv_caches(cache):
        raise TypeError(
            f"cache is a {type(cache).__name__} with no KVCache in it; expected what model.init_cache gives, "
            "or the .cache of an earlier result."
        )
    concrete = [each for each in buffers if isinstance(each, Array) and not isinstance(each, jax.core.Tracer)]
    if any(buffer.is_deleted() for buffer in concrete):
        raise ValueError(
            "This cache was consumed by an earlier call. Pass that call's result.cache, or keep a branch "
            "beforehand with jax.tree.map(jnp.copy, cache). If generate raised, the cache is in its "
            "exception's .result."
        )
    for kv_cache in list_kv_caches(cache):
        if kv_cache.batch_size != batch:
            raise ValueError(
                f"The cache has {kv_cache.batch_size} rows but there are {batch} prompts; "
                "expected one prompt for each row. cache.take(indices) drops or forks rows."
            )
