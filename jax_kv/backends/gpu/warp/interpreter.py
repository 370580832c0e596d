"""The kernels' bodies in plain JAX, on any machine: `PlainX` has the methods of a card's `X`.

Warps run one after another and copies land at once, so this shows a kernel's arithmetic and addressing, but
not its synchronisation. Memory starts as NaN, and a read that is out of range gives NaN.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, Ref, lax
from jax.experimental import pallas as pl
from jax.typing import ArrayLike, DTypeLike

from jax_kv.backends.gpu.support import Gpu
from jax_kv.backends.gpu.warp.kernel import (
    PIECE,
    WIDENED_OVER,
    BarrierBuffer,
    Buffer,
    Inputs,
    Kernel,
    MatrixBuffer,
    Outputs,
    ScaleBuffer,
    Shared,
    Updated,
)
from jax_kv.backends.gpu.warp.warp import Warp
from jax_kv.cache.quantize import widen


@dataclasses.dataclass(frozen=True)
class PlainGrid:
    down: int = 32
    run: int = 1
    parts: int = 1
    part: Array | int = 0

    @property
    def span(self) -> int:
        return 32 // self.down * self.run

    def range(self, count: int) -> Array:
        return jnp.arange(count, dtype=jnp.int32)

    def column_range(self, count: int) -> Array:
        turns, within = jnp.divmod(self.range(count), 2 * self.span)
        return (turns * self.parts + self.part) * 2 * self.span + within

    def full(self, count: int, value: ArrayLike) -> Array:
        return jnp.full(count, value)

    def zeros(self, rows: int, columns: int) -> Array:
        return jnp.zeros((rows, columns), jnp.float32)

    def per_row(self, vector: Array, columns: int) -> Array:
        return lax.broadcast_in_dim(vector, (len(vector), columns), [0])

    def per_column(self, vector: Array, rows: int) -> Array:
        return lax.broadcast_in_dim(vector, (rows, len(vector)), [1])

    def hide(self, number: Array) -> Array:
        return number

    def cumsum(self, values: Array) -> Array:
        return jnp.cumsum(values, dtype=jnp.int32)

    def keep_columns(self, matrix: Array, low: Array, high: Array) -> Array:
        columns = self.range(matrix.shape[1])
        return jnp.where((columns >= low[:, None]) & (columns < high[:, None]), matrix, -jnp.inf)

    def keep_marked(self, matrix: Array, words: Sequence[Array]) -> Array:
        word, bit = np.divmod(np.arange(matrix.shape[1], dtype=np.int32), 32)
        return jnp.where(jnp.stack(words, axis=1)[:, word] >> bit & 1 == 1, matrix, -jnp.inf)

    def gather(self, ref: Ref, index: Array | int, where: Array | bool = True) -> Array:
        values = ref[...].at[_unravel(index, ref.shape)].get(mode="fill", wrap_negative_indices=False)
        return jnp.where(where, jnp.broadcast_to(values, jnp.shape(index)), jnp.zeros((), ref.dtype))

    gather_columns = gather

    def scatter(self, ref: Ref, index: Array | int, values: ArrayLike, where: Array | bool = True) -> None:
        places = ref[...].at[_unravel(jnp.where(where, index, -1), ref.shape)]
        ref[...] = places.set(jnp.asarray(values).astype(ref.dtype), mode="drop", wrap_negative_indices=False)

    def take(self, ref: Ref, rows: Array, where: Array | bool, columns: Array, together: int = 1) -> Array:
        return self.gather(ref, *self._locate(ref, rows, where, columns))

    def load(self, ref: Ref, rows: Array, where: Array | bool, columns: int, first: Array | int = 0) -> Array:
        return self.take(ref, rows, where, self.column_range(columns) + first)

    def store(
        self, ref: Ref, rows: Array, where: Array | bool, matrix: Array, first: Array | int = 0
    ) -> None:
        index, where = self._locate(ref, rows, where, self.column_range(matrix.shape[1]) + first)
        self.scatter(ref, index, matrix, where)

    def _locate(self, ref: Ref, rows: Array, where: Array | bool, columns: Array) -> tuple[Array, Array]:
        inside = jnp.asarray(where)[..., None] & (columns < ref.shape[-1])
        return rows[:, None] * ref.shape[-1] + columns, inside


def _unravel(index: Array | int, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """Unlike `jnp.unravel_index`, this does not clip an index that is out of range."""
    indices = []
    index = jnp.asarray(index)
    for size in shape[:0:-1]:
        index, within = jnp.divmod(index, size)
        indices.append(within)
    return (index, *indices[::-1]) if shape else ()


def _allocate(shape: tuple[int, ...], dtype: DTypeLike) -> Ref:
    """Memory whose contents spoil any result that reads it before it is written."""
    return jax.new_ref(jnp.full(shape, jnp.nan if jnp.issubdtype(dtype, jnp.floating) else 127, dtype))


class PlainMatrices:
    def __init__(self, shape: MatrixBuffer):
        self.shape = shape
        self._ref = _allocate((shape.stages, shape.rows, shape.columns), shape.dtype)

    def copy(
        self, stage: Array, first: Array | int, source: Ref, rows: Array, where: Array, columns: range
    ) -> None:
        matrix = PlainGrid().load(source, rows, where, len(columns), columns.start)
        self.store(stage, jnp.pad(matrix, [(0, 0), (0, self.shape.columns - len(columns))]), first=first)

    def store(
        self, stage: Array, matrix: Array, grid: PlainGrid | None = None, first: Array | int = 0
    ) -> None:
        self._ref[stage, pl.ds(first, len(matrix))] = matrix.astype(self.shape.dtype)

    def load(self, stage: Array, grid: PlainGrid | None = None) -> Array:
        return self._ref[stage]

    def widen(self, stage: Array) -> Array:
        if self.shape.dtype.itemsize == 2:
            return self.load(stage).astype(jnp.float32)
        return widen(self.load(stage)) / WIDENED_OVER[self.shape.dtype.name]


class PlainScales:
    def __init__(self, shape: ScaleBuffer):
        self._ref = _allocate((shape.stages, 2, shape.keys), jnp.float32)

    def copy(self, stage: Array, first: Array | int, source: Ref, index: Array, where: Array) -> None:
        self._ref[stage, :, pl.ds(first, PIECE)] = PlainGrid().gather(source, index, where).reshape(2, PIECE)

    def load(self, stage: Array, plane: int, grid: PlainGrid) -> Array:
        return self._ref[stage, plane]


@dataclasses.dataclass(frozen=True)
class PlainWarp:
    block: Array
    index: Array

    lanes = PlainGrid()
    grid = PlainGrid

    def score(self, queries: Array, keys: PlainMatrices, stage: Array, grid: PlainGrid) -> Array:
        own = keys.widen(stage)[:, grid.column_range(queries.shape[1])]
        return jnp.matmul(queries.astype(jnp.float32), own.T, precision="highest")

    def score_staged(
        self, queries: PlainMatrices, which: Array, keys: PlainMatrices, stage: Array, grid: PlainGrid
    ) -> Array:
        return self.score(queries.load(which), keys, stage, grid)

    def accumulate(
        self, acc: Array, weights: Array, values: PlainMatrices, stage: Array, grid: PlainGrid
    ) -> Array:
        own = values.widen(stage)[:, grid.column_range(acc.shape[1])]
        return acc + jnp.matmul(weights.astype(jnp.float32), own, precision="highest")

    def share(self, tasks: int, task: Callable[[Array], None]) -> None:
        """The block's other warps are not running, so this one does their part too."""
        pl.loop(0, tasks)(task)

    def cover(self, own: Array | int, parts: int) -> Sequence[Array | int]:
        """Likewise."""
        return range(parts)

    def _do_nothing(self, later: int = 0) -> None: ...

    commit_copies = wait_for_copies = sync = sync_block = _do_nothing


@dataclasses.dataclass(frozen=True)
class Interpreter:
    gpu: Gpu

    def launch(
        self,
        kernel: Kernel[Inputs, Updated, Outputs, Shared],
        inputs: Inputs,
        updated: Updated,
        outputs: Outputs,
    ) -> tuple[Updated, Outputs]:
        inputs, updated = jax.tree.map(lambda array: jax.new_ref(jnp.asarray(array)), (inputs, updated))
        outputs = jax.tree.map(lambda like: _allocate(like.shape, like.dtype), outputs)

        @pl.loop(0, kernel.blocks * kernel.warps)
        def _(nth: Array) -> None:
            warp = cast(Warp, PlainWarp(*jnp.divmod(nth, kernel.warps)))
            shared = jax.tree.map(_allocate_shared, kernel.shared)
            kernel.body(warp, inputs, updated, outputs, shared)

        return jax.tree.map(jax.freeze, (updated, outputs))


def _allocate_shared(buffer: Buffer) -> PlainMatrices | PlainScales:
    assert not isinstance(buffer, BarrierBuffer), "warps that run in turn cannot wait for each other"
    return PlainMatrices(buffer) if isinstance(buffer, MatrixBuffer) else PlainScales(buffer)
