"""The kernels' bodies in plain JAX, on any machine: each class has the methods of its namesake on a card.

Warps run one after another and copies land at once, so this shows a kernel's arithmetic and addressing, but
not its synchronisation. Memory starts as NaN, and a read that is out of range gives NaN.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jax_kv.backends.gpu.tiles import Gpu
from jax_kv.backends.gpu.warp import buffers
from jax_kv.backends.gpu.warp.buffers import PIECE, WIDENED_OVER
from jax_kv.backends.gpu.warp.kernel import Kernel
from jax_kv.backends.gpu.warp.lanes import Ref
from jax_kv.cache.quantize import widen


@dataclasses.dataclass(frozen=True)
class Grid:
    down: int = 32
    run: int = 1

    @property
    def span(self) -> int:
        return 32 // self.down * self.run

    def range(self, count: int) -> Array:
        return jnp.arange(count, dtype=jnp.int32)

    column_range = range

    def full(self, count: int, value: Any) -> Array:
        return jnp.full(count, value)

    def zeros(self, rows: int, columns: int) -> Array:
        return jnp.zeros((rows, columns), jnp.float32)

    def per_row(self, vector: Array, columns: int) -> Array:
        return lax.broadcast_in_dim(vector, (len(vector), columns), [0])

    def per_column(self, vector: Array, rows: int) -> Array:
        return lax.broadcast_in_dim(vector, (rows, len(vector)), [1])

    def cumsum(self, values: Array) -> Array:
        return jnp.cumsum(values, dtype=jnp.int32)

    def keep_columns(self, matrix: Array, low: Array, high: Array) -> Array:
        columns = self.range(matrix.shape[1])
        return jnp.where((columns >= low[:, None]) & (columns < high[:, None]), matrix, -jnp.inf)

    def keep_marked(self, matrix: Array, words: Sequence[Array]) -> Array:
        word, bit = np.divmod(np.arange(matrix.shape[1], dtype=np.int32), 32)
        return jnp.where(jnp.stack(words, axis=1)[:, word] >> bit & 1 == 1, matrix, -jnp.inf)

    def gather(self, ref: Ref, index: Any, where: Any = True) -> Array:
        values = ref[...].at[_unravel(index, ref.shape)].get(mode="fill", wrap_negative_indices=False)
        return jnp.where(where, jnp.broadcast_to(values, jnp.shape(index)), jnp.zeros((), ref.dtype))

    gather_columns = gather

    def scatter(self, ref: Ref, index: Any, values: Any, where: Any = True, row: Any = 0) -> None:
        index += row * (ref.shape[-1] if ref.shape else 0)
        places = ref[...].at[_unravel(jnp.where(where, index, -1), ref.shape)]
        ref[...] = places.set(jnp.asarray(values).astype(ref.dtype), mode="drop", wrap_negative_indices=False)

    def load(self, ref: Ref, rows: Array, where: Any, columns: int, first: Any = 0) -> Array:
        return self.gather(ref, *self._places(ref, rows, where, columns, first))

    def store(self, ref: Ref, rows: Array, where: Any, matrix: Array, first: Any = 0) -> None:
        index, where = self._places(ref, rows, where, matrix.shape[1], first)
        self.scatter(ref, index, matrix, where)

    def _places(self, ref: Ref, rows: Array, where: Any, count: int, first: Any) -> tuple[Array, Array]:
        columns = self.range(count) + first
        inside = jnp.asarray(where)[..., None] & (columns < ref.shape[-1])
        return rows[:, None] * ref.shape[-1] + columns, inside


def _unravel(index: Any, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Unlike `jnp.unravel_index`, this does not clip an index that is out of range."""
    indices = []
    for size in shape[:0:-1]:
        index, within = jnp.divmod(index, size)
        indices.append(within)
    return (index, *indices[::-1]) if shape else ()


def _unwritten(shape: tuple[int, ...], dtype: Any) -> Ref:
    return jax.new_ref(jnp.full(shape, jnp.nan if jnp.issubdtype(dtype, jnp.floating) else 127, dtype))


class Matrices:
    def __init__(self, shape: buffers.Matrices):
        self.shape = shape
        self._ref = _unwritten((shape.stages, shape.rows, shape.columns), shape.dtype)

    def copy(self, stage: Any, first: Any, source: Ref, rows: Array, where: Array, column: int) -> None:
        self._ref[stage, pl.ds(first, len(rows))] = Grid().load(
            source, rows, where, self.shape.columns, column
        )

    def store(self, stage: Any, matrix: Array, grid: Grid) -> None:
        self._ref[stage] = matrix.astype(self.shape.dtype)

    def load(self, stage: Any, grid: Grid | None = None) -> Array:
        return self._ref[stage]

    def widened(self, stage: Any) -> Array:
        if self.shape.dtype.itemsize == 2:
            return self.load(stage).astype(jnp.float32)
        return widen(self.load(stage)) / WIDENED_OVER[self.shape.dtype.name]


class Scales:
    def __init__(self, shape: buffers.Scales):
        self._ref = _unwritten((shape.stages, 2, shape.keys), jnp.float32)

    def copy(self, stage: Any, first: Any, source: Ref, index: Array, where: Array) -> None:
        self._ref[stage, :, pl.ds(first, PIECE)] = Grid().gather(source, index, where).reshape(2, PIECE)

    def load(self, stage: Any, plane: int, grid: Grid) -> Array:
        return self._ref[stage, plane]


@dataclasses.dataclass(frozen=True)
class Warp:
    block: Array
    index: Array

    lanes = Grid()
    grid = Grid

    def scores(self, queries: Array, keys: Matrices, stage: Array) -> Array:
        return jnp.matmul(queries.astype(jnp.float32), keys.widened(stage).T, precision="highest")

    def staged_scores(self, queries: Matrices, which: Array, keys: Matrices, stage: Array) -> Array:
        return self.scores(queries.load(which), keys, stage)

    def accumulate(self, acc: Array, weights: Array, values: Matrices, stage: Array) -> Array:
        return acc + jnp.matmul(weights.astype(jnp.float32), values.widened(stage), precision="highest")

    def share(self, tasks: int, task: Callable[[Array], None]) -> None:
        """The block's other warps are not running, so this one does their part too."""
        pl.loop(0, tasks)(task)

    def opaque(self, number: Array) -> Array:
        return number

    def _nothing(self, later: int = 0) -> None: ...

    commit_copies = wait_for_copies = sync = sync_block = _nothing


@dataclasses.dataclass(frozen=True)
class Interpreter:
    gpu: Gpu

    def launch(self, kernel: Kernel, inputs: Any, updated: Any, outputs: Any) -> tuple[Any, Any]:
        inputs, updated = jax.tree.map(lambda array: jax.new_ref(jnp.asarray(array)), (inputs, updated))
        outputs = jax.tree.map(lambda like: _unwritten(like.shape, like.dtype), outputs)

        @pl.loop(0, kernel.blocks * kernel.warps)
        def _(nth: Array) -> None:
            warp: Any = Warp(*jnp.divmod(nth, kernel.warps))
            shared = jax.tree.map(lambda each: _IN_SHARED_MEMORY[type(each)](each), kernel.shared)
            kernel.body(warp, inputs, updated, outputs, shared)

        return jax.tree.map(jax.freeze, (updated, outputs))


_IN_SHARED_MEMORY: dict[type, Any] = {buffers.Matrices: Matrices, buffers.Scales: Scales}
