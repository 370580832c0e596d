"""A model and its cache on their devices, and the compiled programs that advance them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jax_kv import checks
from jax_kv.cache import KVCache, spec_of
from jax_kv.cache.addressing import tokens_assured


@dataclasses.dataclass(frozen=True)
class CacheState:
    """What the host needs to know of one `KVCache`."""

    lengths: np.ndarray
    overflowed: np.ndarray
    limit: int | None  # The most tokens a row can take. A ring has no limit.
    page_size: int | None
    free_pages: int

    @property
    def sure_steps(self) -> float:
        """How many more tokens every row can take before a pool might run out."""
        if self.page_size is None:
            return math.inf
        return tokens_assured(self.free_pages, len(self.lengths), self.page_size)


def kv_caches(cache: Any) -> list[KVCache]:
    """Every `KVCache` in a model's cache, which may be one or any pytree of them."""
    return [node for node in jax.tree.leaves(cache, is_leaf=_is_kv_cache) if _is_kv_cache(node)]


def check_model(model: Any) -> None:
    if not callable(model) or not hasattr(model, "init_cache"):
        raise TypeError(
            f"model is a {type(model).__name__}; expected a model with init_cache(batch_size, capacity) that "
            "is called as model(tokens, cache, mask=..., last_only=...), such as load_model gives."
        )
    if jax.tree_util.all_leaves([model]):
        raise TypeError(
            f"model is a {type(model).__name__}, which is not a pytree, so its weights would be compiled in "
            "as constants. Use an nnx.Module, or hold the weights in a flax.struct.dataclass."
        )


def check_not_traced(*arguments: Any) -> None:
    # Under jit even a new constant is traced, so this holds for arguments that are closed over too.
    if checks.is_traced(arguments, jnp.zeros(())):
        raise TypeError(
            "generate and stream compile their own steps and read tokens back, so they cannot run under jit, "
            "vmap or grad. Call them outside, or call the model in a lax.scan."
        )


class Runner:
    """Holds the model and the cache as flat lists of arrays, so that a step walks no pytree."""

    def __init__(self, model: Any, cache: Any) -> None:
        leaves, model_tree = jax.tree.flatten(model)
        weights = [leaf for leaf in leaves if _is_array(leaf)]
        buffers, cache_tree = jax.tree.flatten(cache)
        _check_cache(cache, buffers)
        self._home = _replicated([*weights, *buffers])
        self._weights = self._gather(weights)
        self._buffers = self._gather(_distinct(buffers))
        self._programs = _programs(
            model_tree,
            tuple(None if _is_array(leaf) else leaf for leaf in leaves),
            cache_tree,
            tuple((weight.shape, weight.sharding) for weight in self._weights),
            tuple(buffer.sharding for buffer in self._buffers),
            self._home,
        )

    @property
    def cache(self) -> Any:
        return self._programs.cache_tree.unflatten(self._buffers)

    def place(self, tree: Any) -> Any:
        """Puts values where the model runs, whole on each device."""
        return jax.device_put(tree, self._home)

    def states(self) -> list[CacheState]:
        """Describes each `KVCache`, waiting for the device."""
        arrays = jax.device_get(self._programs.inspect(self._buffers))
        return [
            CacheState(
                lengths=lengths,
                overflowed=overflowed,
                limit=None if spec_of(part).ring else part.capacity,
                page_size=spec_of(part).page_size,
                free_pages=int(free_pages or 0),
            )
            for part, (lengths, overflowed, free_pages) in zip(kv_caches(self.cache), arrays, strict=True)
        ]

    def vocab_size(self, batch_size: int) -> int:
        """The width of the logits, from tracing the decode step. Its compilation reuses that trace."""
        if self._programs.vocab_size is None:
            step = self.place((np.zeros((batch_size, 1), np.int32), np.ones((batch_size, 1), bool)))
            logits, _, _ = self._programs.forward.eval_shape(self._weights, self._buffers, *step)
            self._programs.vocab_size = logits.shape[1]
        return self._programs.vocab_size

    def forward(self, tokens: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Appends tokens without waiting. Gives the last logits `[B, vocab]`, and which rows overflowed."""
        logits, overflowed, self._buffers = self._programs.forward(self._weights, self._buffers, tokens, mask)
        return logits, overflowed

    def restore(self, lengths: Sequence[np.ndarray]) -> None:
        """Thaws refused rows, and takes each `KVCache` back to its `lengths`."""
        self._buffers = self._programs.restore(self._buffers, [rows.astype(np.int32) for rows in lengths])

    def _gather(self, arrays: list[Any]) -> list[jax.Array]:
        """Moves arrays that have no place of their own now, rather than at every step."""
        return [
            array
            if isinstance(array, jax.Array) and (array.committed or array.sharding == self._home)
            else self.place(array)
            for array in arrays
        ]


class _Programs:
    """The programs for one structure. `constants` has the model's leaves, with None in each array's place."""

    def __init__(
        self,
        model_tree: Any,
        constants: tuple[Any, ...],
        cache_tree: Any,
        weight_layouts: tuple[tuple[tuple[int, ...], Sharding], ...],
        cache_shardings: tuple[Sharding, ...],
        home: Sharding,
    ) -> None:
        self._model_tree, self._constants, self.cache_tree = model_tree, constants, cache_tree
        self.vocab_size: int | None = None
        # With every sharding named, a step's outputs are fit inputs for the same program, and it does not
        # matter whether an array is committed to its device.
        weights, buffers = [sharding for _, sharding in weight_layouts], list(cache_shardings)
        self.forward: Any = jax.jit(
            self._forward,
            donate_argnums=1,
            in_shardings=(weights, buffers, home, home),
            out_shardings=(home, home, buffers),
        )
        self.inspect = jax.jit(self._inspect, in_shardings=(buffers,), out_shardings=home)
        self.restore = jax.jit(self._restore, donate_argnums=0, out_shardings=buffers)

    def _forward(self, weights: list, buffers: list, tokens: jax.Array, mask: jax.Array) -> tuple:
        arrays = iter(weights)
        model = self._model_tree.unflatten(
            [next(arrays) if leaf is None else leaf for leaf in self._constants]
        )
        logits, cache = model(tokens, self.cache_tree.unflatten(buffers), mask=mask, last_only=True)
        if logits.ndim != 3 or logits.shape[:2] != (len(tokens), 1):
            raise ValueError(
                f"With last_only=True the model gave logits of shape {logits.shape}; expected "
                f"({len(tokens)}, 1, vocab), for each row's last real token."
            )
        parts, passed = kv_caches(cache), {*map(id, buffers)}
        stale = any(passed.issuperset(map(id, jax.tree.leaves(part))) for part in parts)
        if stale or jax.tree.structure(cache) != self.cache_tree:
            raise ValueError(
                "The model did not return its updated cache; expected (logits, cache), with every KVCache "
                "that its attention layers returned, in the structure that was passed."
            )
        overflowed = functools.reduce(jnp.logical_or, [part.overflowed for part in parts])
        return logits[:, 0].astype(jnp.float32), overflowed, jax.tree.leaves(cache)

    def _inspect(self, buffers: list) -> list:
        parts = kv_caches(self.cache_tree.unflatten(buffers))
        return [(part.lengths, part.overflowed, part.free_pages) for part in parts]

    def _restore(self, buffers: list, lengths: list) -> list:
        targets = iter(lengths)

        def back(node: Any) -> Any:
            if not _is_kv_cache(node):
                return node
            return node.resume().rewind(jnp.maximum(node.lengths - next(targets), 0))

        return jax.tree.leaves(jax.tree.map(back, self.cache_tree.unflatten(buffers), is_leaf=_is_kv_cache))


_programs = functools.lru_cache(maxsize=256)(_Programs)  # It holds structures, never arrays.


def _is_kv_cache(node: Any) -> bool:
    return isinstance(node, KVCache)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _check_cache(cache: Any, buffers: list) -> None:
    if not kv_caches(cache):
        raise TypeError(
            f"cache is a {type(cache).__name__} with no KVCache in it; expected what model.init_cache gives, "
            "or the .cache of an earlier result."
        )
    if any(isinstance(buffer, jax.Array) and buffer.is_deleted() for buffer in buffers):
        raise ValueError(
            "This cache was consumed by an earlier call. Pass that call's result.cache, or keep a branch "
            "beforehand with jax.tree.map(jnp.copy, cache)."
        )


def _distinct(buffers: list) -> list:
    """Copies arrays that stand twice, as in `[cache] * layers`, since each can be donated only once."""
    last = {id(buffer): index for index, buffer in enumerate(buffers)}
    return [buffer if last[id(buffer)] == index else jnp.copy(buffer) for index, buffer in enumerate(buffers)]


def _replicated(arrays: list) -> Sharding:
    """A sharding that gives a whole copy to every device, and so to every host, that these arrays are on."""
    placed = [array for array in arrays if isinstance(array, jax.Array)] or [jnp.zeros(())]
    widest = max(placed, key=lambda array: (array.sharding.num_devices, array.committed)).sharding
    return NamedSharding(widest.mesh, PartitionSpec()) if isinstance(widest, NamedSharding) else widest
