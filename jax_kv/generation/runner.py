"""A model and its cache on their devices, and the compiled programs that advance them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jax_kv.cache.addressing import tokens_assured
from jax_kv.cache.append import LONGEST_ROW
from jax_kv.cache.stepping import lengths_between_steps
from jax_kv.generation.model import Structure, kv_caches


@dataclasses.dataclass(frozen=True)
class CacheState:
    """What the host needs to know of one `KVCache`."""

    lengths: np.ndarray
    overflowed: np.ndarray
    limit: int | None  # The most tokens a row can take. A ring has no limit.
    page_size: int | None
    free_pages: int

    @property
    def guaranteed_steps(self) -> int:
        """How many more tokens every row can take before a pool, or a ring's count, might run out."""
        countable = LONGEST_ROW - int(self.lengths.max())
        if self.page_size is None:
            return countable
        return min(countable, tokens_assured(self.free_pages, len(self.lengths), self.page_size))


class Runner:
    """Holds the model and the cache as flat lists of arrays, so that a step walks no pytree.

    `forward`, `restore` and `revert_state` consume the buffers, so call them under `defer_ctrl_c`.
    """

    def __init__(self, structure: Structure, weights: list, buffers: list) -> None:
        self._replicated = _replicated_sharding([*weights, *buffers])
        self.weights = self.commit(weights)
        self.buffers = self.commit(_distinct(buffers))
        self.programs = _programs(
            structure,
            tuple((weight.shape, weight.sharding) for weight in self.weights),
            tuple((buffer.shape, buffer.sharding) for buffer in self.buffers),
            self._replicated,
        )

    @property
    def cache(self) -> Any:
        return self.programs.structure.cache_tree.unflatten(self.buffers)

    def place(self, tree: Any) -> Any:
        """Puts values where the model runs, whole on each device."""
        return jax.device_put(tree, self._replicated)

    def commit(self, arrays: list[Any]) -> list[jax.Array]:
        """Places each array that is committed to no device, since JAX would move it again at every step."""
        return [
            array
            if isinstance(array, jax.Array) and (array.committed or array.sharding == self._replicated)
            else self.place(array)
            for array in arrays
        ]

    def bring(self, arrays: list[Any]) -> list[jax.Array]:
        """As `commit`, and also moves each array that is committed to other devices than the model."""
        devices = self._replicated.device_set
        return [
            array if array.sharding.device_set == devices else self.place(array)
            for array in self.commit(arrays)
        ]

    def states(self) -> list[CacheState]:
        """Describes each `KVCache`, waiting for the device."""
        arrays = jax.device_get(self.programs.inspect(self.buffers))
        return [
            CacheState(
                lengths=lengths,
                overflowed=overflowed,
                limit=None if kv_cache.ring else kv_cache.capacity,
                page_size=kv_cache.page_size,
                free_pages=int(free_pages or 0),
            )
            for kv_cache, (lengths, overflowed, free_pages) in zip(kv_caches(self.cache), arrays, strict=True)
        ]

    def vocab_size(self, batch_size: int) -> int:
        """The width of the logits, from tracing the decode step. Its compilation reuses that trace."""
        if self.programs.vocab_size is None:
            step = self.place((np.zeros((batch_size, 1), np.int32), np.ones((batch_size, 1), bool)))
            logits, _, _ = self.programs.forward.eval_shape(self.weights, self.buffers, *step)
            self.programs.vocab_size = logits.shape[1]
        return self.programs.vocab_size

    def compile_forward(self, shape: tuple[int, ...]) -> None:
        """Does the slow part of a first `forward` with tokens of this shape, which is safe to interrupt."""
        if shape not in self.programs.compiled_shapes:
            step = self.place((np.zeros(shape, np.int32), np.ones(shape, bool)))
            self.programs.forward.lower(self.weights, self.buffers, *step).compile()
            self.programs.compiled_shapes.add(shape)

    def forward(self, tokens: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Appends tokens without waiting. Gives the last logits `[B, vocab]`, and which rows overflowed."""
        logits, overflowed, self.buffers = self.programs.forward(self.weights, self.buffers, tokens, mask)
        return logits, overflowed

    def restore(self, lengths: Sequence[np.ndarray]) -> None:
        """Clears `overflowed`, and takes each `KVCache` back to its `lengths`."""
        targets = self.place([rows.astype(np.int32) for rows in lengths])
        self.buffers = self.programs.restore(self.buffers, targets)

    def copy_state(self) -> list[jax.Array]:
        return [jnp.copy(buffer) for buffer in self.programs.structure.select_state(self.buffers)]

    def revert_state(self, earlier: list[jax.Array], rows: np.ndarray) -> None:
        """Puts what `copy_state` gave back in the marked rows."""
        self.buffers = self.programs.revert_state(self.buffers, earlier, self.place(rows))


class Programs:
    """The jitted programs for one structure and one layout of its arrays.

    `replicated` is the sharding of everything else: a whole copy on each device that holds those arrays.
    """

    def __init__(
        self,
        structure: Structure,
        weight_layouts: tuple[tuple[tuple[int, ...], Sharding], ...],
        buffer_layouts: tuple[tuple[tuple[int, ...], Sharding], ...],
        replicated: Sharding,
    ) -> None:
        self.structure = structure
        self.replicated = replicated
        self.vocab_size: int | None = None
        self.compiled_shapes: set[tuple[int, ...]] = set()
        # With every sharding named, a step's outputs can be its next inputs without a new compilation,
        # whether or not the first inputs were committed to their devices.
        self.weight_shardings = [sharding for _, sharding in weight_layouts]
        self.buffer_shardings = buffers = [sharding for _, sharding in buffer_layouts]
        self.forward: Any = jax.jit(
            structure.forward,
            donate_argnums=1,
            in_shardings=(self.weight_shardings, buffers, replicated, replicated),
            out_shardings=(replicated, replicated, buffers),
        )
        self.inspect = jax.jit(self._inspect, in_shardings=(buffers,), out_shardings=replicated)
        self.restore = jax.jit(
            structure.restore, donate_argnums=0, in_shardings=(buffers, replicated), out_shardings=buffers
        )
        self.revert_state = jax.jit(structure.revert_state, donate_argnums=0, out_shardings=buffers)

    def _inspect(self, buffers: list) -> list:
        return [
            (lengths_between_steps(kv_cache), kv_cache.overflowed, kv_cache.free_pages)
            for kv_cache in self.structure.caches(buffers)
        ]


_programs = functools.lru_cache(maxsize=256)(Programs)  # The cache holds structures, never arrays.


def _distinct(buffers: list) -> list:
    """Copies arrays that stand twice, as in `[cache] * layers`, since each can be donated only once."""
    last = {id(buffer): index for index, buffer in enumerate(buffers)}
    return [buffer if last[id(buffer)] == index else jnp.copy(buffer) for index, buffer in enumerate(buffers)]


def _replicated_sharding(arrays: list) -> Sharding:
    """A sharding that gives a whole copy to every device, and so to every host, that these arrays are on."""
    placed = [array for array in arrays if isinstance(array, jax.Array)] or [jax.device_put(0)]
    widest = max(placed, key=lambda array: (array.sharding.num_devices, array.committed)).sharding
    return NamedSharding(widest.mesh, PartitionSpec()) if isinstance(widest, NamedSharding) else widest
