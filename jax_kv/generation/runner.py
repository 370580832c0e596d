"""A model and its cache on their devices, and the compiled programs that advance them."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jax_kv.cache import spec_of
from jax_kv.cache.addressing import tokens_assured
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
    def guaranteed_steps(self) -> float:
        """How many more tokens every row can take before a pool might run out."""
        if self.page_size is None:
            return math.inf
        return tokens_assured(self.free_pages, len(self.lengths), self.page_size)


class Runner:
    """Holds the model and the cache as flat lists of arrays, so that a step walks no pytree."""

    def __init__(self, structure: Structure, weights: list, buffers: list) -> None:
        self._replicated = _replicated_sharding([*weights, *buffers])
        self.weights = self.commit(weights)
        # The last program's results, which end with the cache's buffers, and how many programs have run.
        self._latest: collections.deque[tuple[Any, int]] = collections.deque(maxlen=1)
        self._latest.append(((self.commit(_distinct(buffers)),), 0))
        self.programs = _programs(
            structure,
            tuple((weight.shape, weight.sharding) for weight in self.weights),
            tuple((buffer.shape, buffer.sharding) for buffer in self.buffers),
            self._replicated,
        )

    @property
    def buffers(self) -> list[jax.Array]:
        results, _ = self._latest[0]
        return results[-1]

    @property
    def outputs(self) -> Any:
        """What the last program gave besides the buffers."""
        results, _ = self._latest[0]
        return results[:-1]

    @property
    def launches(self) -> int:
        """How many programs have advanced the cache. It is exact after an interrupt too."""
        _, count = self._latest[0]
        return count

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

    def states(self) -> list[CacheState]:
        """Describes each `KVCache`, waiting for the device."""
        arrays = jax.device_get(self.programs.inspect(self.buffers))
        return [
            CacheState(
                lengths=lengths,
                overflowed=overflowed,
                limit=None if spec_of(kv_cache).ring else kv_cache.capacity,
                page_size=spec_of(kv_cache).page_size,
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

    def forward(self, tokens: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Appends tokens without waiting. Gives the last logits `[B, vocab]`, and which rows overflowed."""
        return self._advance(self.programs.forward, tokens.shape, self.weights, self.buffers, tokens, mask)

    def restore(self, lengths: Sequence[np.ndarray]) -> None:
        """Clears `overflowed`, and takes each `KVCache` back to its `lengths`."""
        targets = self.place([rows.astype(np.int32) for rows in lengths])
        self._advance(self.programs.restore, (), self.buffers, targets)

    def _advance(self, program: Any, shape: tuple[int, ...], *args: Any) -> Any:
        """Runs a program that consumes the buffers, in such a way that no interrupt can lose the new buffers.

        Python raises an interrupt only between bytecodes, so `deque.extend`, which is C code, both calls the
        program and stores its results. A program's first launch does return through JAX's Python code, so
        Ctrl-C is deferred during that launch.
        """
        call = zip(itertools.starmap(program, [args]), [self.launches + 1], strict=True)
        if (program, shape) in self.programs.launched:
            self._latest.extend(call)
        else:
            program.lower(*args).compile()  # The slow part, which can be interrupted safely.
            with _deferring_ctrl_c():
                self._latest.extend(call)
            self.programs.launched.add((program, shape))
        return self.outputs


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
        self.structure, self.replicated = structure, replicated
        self.vocab_size: int | None = None
        # The programs that have run, each with its tokens' shape.
        self.launched: set[tuple[object, tuple[int, ...]]] = set()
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
            self._restore, donate_argnums=0, in_shardings=(buffers, replicated), out_shardings=(buffers,)
        )

    def _inspect(self, buffers: list) -> list:
        return [
            (kv_cache.lengths, kv_cache.overflowed, kv_cache.free_pages)
            for kv_cache in self.structure.caches(buffers)
        ]

    def _restore(self, buffers: list, lengths: list) -> tuple[list]:
        return (self.structure.restore(buffers, lengths),)


_programs = functools.lru_cache(maxsize=256)(Programs)  # The cache holds structures, never arrays.


@contextlib.contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(signal.SIGINT, None)


def _distinct(buffers: list) -> list:
    """Copies arrays that stand twice, as in `[cache] * layers`, since each can be donated only once."""
    last = {id(buffer): index for index, buffer in enumerate(buffers)}
    return [buffer if last[id(buffer)] == index else jnp.copy(buffer) for index, buffer in enumerate(buffers)]


def _replicated_sharding(arrays: list) -> Sharding:
    """A sharding that gives a whole copy to every device, and so to every host, that these arrays are on."""
    placed = [array for array in arrays if isinstance(array, jax.Array)] or [jax.device_put(0)]
    widest = max(placed, key=lambda array: (array.sharding.num_devices, array.committed)).sharding
    return NamedSharding(widest.mesh, PartitionSpec()) if isinstance(widest, NamedSharding) else widest
