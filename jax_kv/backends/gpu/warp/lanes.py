"""Arrays in the registers of one warp, and how they move to and from global memory.

Pallas gives a program four warps that act as one. Here each warp has arrays and scalars of its own: the
layouts declare the warps to be replicas, so Mosaic never makes one wait for another.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike
from jaxlib.mlir.dialects import arith

from jax_kv.backends.gpu.warp import ptx
from jax_kv.backends.gpu.warp.kernel import Ref
from jax_kv.backends.gpu.warp.ptx import READ, SCALAR, WRITTEN, Layout, Register

_REPLICAS = (plgpu.Replicated(4),)


@dataclasses.dataclass(frozen=True)
class Lanes:
    """Vectors that are dealt out to `down` groups of lanes, one element at a time."""

    down: int = 32

    @property
    def rows(self) -> Layout:
        lanes = (-2,) if self.down == 32 else (-2, plgpu.Replicated(32 // self.down))
        return plgpu.Layout.TILED(plgpu.Tiling(((self.down,), (1,))), _REPLICAS, lanes, -1)

    def range(self, count: int) -> Array:
        def emit() -> list[Register]:
            group, _ = ptx.divide(ptx.lane(), 32 // self.down)
            return [ptx.join(ptx.linear((group, 1), plus=n)) for n in range(0, count, self.down)]

        return ptx.inline(emit, result=ptx.Returned((count,), np.int32, self.rows))

    def full(self, count: int, value: ArrayLike) -> Array:
        return plgpu.layout_cast(jnp.full(count, value), self.rows)

    def gather(self, ref: Ref, index: Array | int, where: Array | bool = True) -> Array:
        """Elements of the flattened `ref`, and 0 unless `where`. `index` is a scalar or a vector."""
        shape = jnp.shape(index)
        operands = self._lay_out(shape, index, where)
        dtype = np.dtype(np.uint8) if ref.dtype == bool else ref.dtype

        def emit(
            base: Register, index: Register | np.ndarray, where: Register | np.ndarray
        ) -> list[Register]:
            loaded = [
                ptx.load("global", ptx.element(base, i, dtype.itemsize), 0, ptx.vector_of(1, dtype), w)
                for i, w in zip(to_scalars(index), to_scalars(where), strict=True)
            ]
            return loaded if shape else ptx.split(loaded[0])

        result = ptx.Returned(shape, dtype, self.rows if shape else SCALAR)
        values = ptx.inline(emit, (ref, READ), *operands, result=result)
        return values.astype(jnp.int32) != 0 if ref.dtype == bool else values

    def scatter(self, ref: Ref, index: Array | int, values: ArrayLike, where: Array | bool = True) -> None:
        """The reverse of `gather`."""
        values = jnp.asarray(values)
        values = values.astype(jnp.int32).astype(jnp.uint8) if ref.dtype == bool else values.astype(ref.dtype)
        size = values.dtype.itemsize

        def emit(base: Register, *operands: Register | np.ndarray) -> None:
            for i, value, wanted in zip(*map(to_scalars, operands), strict=True):
                ptx.store("global", ptx.element(base, i, size), 0, ptx.join(value), wanted)

        operands = self._lay_out(jnp.shape(index), index, values, where)
        ptx.inline(emit, (ref, WRITTEN), *operands)

    def cumsum(self, values: Array) -> Array:
        """The inclusive prefix sums of an int32 or bool vector. `down` must be 32."""

        def shuffle(mode: str, register: Register, lane: int, then: str = "") -> Register:
            clamp = 0 if mode == "up" else 31
            text = f"{{ .reg .pred p; shfl.sync.{mode}.b32 $0|p, $1, {lane}, {clamp}, -1; {then} }}"
            return ptx.asm(text, register, results=[ptx.integer()])[0]

        def emit(registers: np.ndarray) -> list[Register]:
            sums = []
            before = ptx.constant(0)
            for total in to_scalars(registers):
                for distance in (1, 2, 4, 8, 16):
                    total = arith.addi(total, shuffle("up", total, distance, "@!p mov.b32 $0, 0;"))
                sums.append(ptx.join(arith.addi(before, total)))
                before = arith.addi(before, shuffle("idx", total, 31))
            return sums

        values = values.astype(jnp.int32)
        return ptx.inline(emit, (values, self.rows), result=ptx.Returned(values.shape, np.int32, self.rows))

    def hide(self, number: Array) -> Array:
        """The same number, hidden from the compiler, which then recomputes what depends on it.

        That frees the registers that would have held those results through a loop.
        """
        result = ptx.Returned((), np.int32, SCALAR)
        return ptx.inline(
            lambda register: ptx.asm("", updated=[register])[0], (number, SCALAR), result=result
        )

    def _lay_out(self, shape: tuple[int, ...], *values: ArrayLike) -> list[tuple[Array, Layout]]:
        return [(jnp.broadcast_to(value, shape), self.rows if shape else SCALAR) for value in values]


@dataclasses.dataclass(frozen=True)
class Grid(Lanes):
    """Matrices, over which the lanes are laid as `down` rows. A lane holds `run` neighbouring columns.

    Its vectors have one element for each row of a matrix.

    Several warps may split the columns that are in memory. Those are dealt out to `parts` warps, two spans at
    a time, and this grid's matrices hold the columns of one `part`.
    """

    run: int = 2
    parts: int = 1
    part: Array | int = 0

    @property
    def span(self) -> int:
        """The columns that the lanes cover at once. A matrix has a multiple of this many."""
        return 32 // self.down * self.run

    @property
    def matrix(self) -> Layout:
        return plgpu.Layout.TILED(
            plgpu.Tiling(((self.down, self.span), (self.run,))), _REPLICAS, (-3, -2), -1
        )

    @property
    def columns(self) -> Layout:
        return self.matrix.reduce(0)

    @property
    def first_column(self) -> Array | int:
        """Where in memory this part begins."""
        return self.part * 2 * self.span

    def list_spans(self, columns: int) -> list[int]:
        """For a matrix of so many columns: how far each span is from `first_column`."""
        turn = 2 * self.span
        return [first // turn * turn * self.parts + first % turn for first in range(0, columns, self.span)]

    def corner(self) -> tuple[Register, Register]:
        """While lowering: the first row and column that this thread holds."""
        row, column = ptx.divide(ptx.lane(), 32 // self.down)
        return row, ptx.linear((column, self.run))

    def column_range(self, count: int) -> Array:
        """The number that each of a matrix's columns has in memory."""

        def emit(start: Register) -> list[Register]:
            column = arith.addi(self.corner()[1], start)
            runs = [range(first, first + self.run) for first in self.list_spans(count)]
            return [ptx.join(*(ptx.linear((column, 1), plus=n) for n in run)) for run in runs]

        result = ptx.Returned((count,), np.int32, self.columns)
        return ptx.inline(emit, (jnp.int32(self.first_column), SCALAR), result=result)

    def zeros(self, rows: int, columns: int) -> Array:
        return plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), self.matrix)

    def per_row(self, vector: Array, columns: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, (len(vector), columns), [0]), self.matrix)

    def per_column(self, vector: Array, rows: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, (rows, len(vector)), [1]), self.matrix)

    def keep_columns(self, matrix: Array, low: Array, high: Array) -> Array:
        """-inf outside each row's columns `low .. high - 1`. Comparing with an iota takes more registers."""

        def emit(registers: np.ndarray, low: np.ndarray, count: np.ndarray) -> np.ndarray:
            hidden = ptx.single(-np.inf)
            kept = registers.copy()
            for row, (first, limit) in enumerate(zip(to_scalars(low), to_scalars(count), strict=True)):
                start = arith.subi(self.corner()[1], first)
                for nth, register in enumerate(registers[row]):
                    values = enumerate(ptx.split(register), nth * self.span)
                    tests = [(ptx.below(ptx.linear((start, 1), plus=n), limit), x) for n, x in values]
                    kept[row, nth] = ptx.join(*(arith.select(seen, x, hidden) for seen, x in tests))
            return kept

        bounds = self._lay_out(matrix.shape[:1], low, jnp.maximum(high - low, 0))
        return ptx.inline(
            emit, (matrix, self.matrix), *bounds, result=ptx.Returned(matrix.shape, np.float32, self.matrix)
        )

    def keep_marked(self, matrix: Array, words: Sequence[Array]) -> Array:
        """-inf in column `n` of each row, unless bit `n % 32` of its entry in `words[n // 32]` is set."""

        def emit(registers: np.ndarray, *words: np.ndarray) -> np.ndarray:
            hidden = ptx.single(-np.inf)
            kept = registers.copy()
            for row, marks in enumerate(zip(*map(to_scalars, words), strict=True)):
                own = [arith.shrui(word, self.corner()[1]) for word in marks]
                for nth, register in enumerate(registers[row]):
                    values = enumerate(ptx.split(register), nth * self.span)
                    tests = [(ptx.bit(own[n // 32], n % 32), x) for n, x in values]
                    kept[row, nth] = ptx.join(*(arith.select(seen, x, hidden) for seen, x in tests))
            return kept

        marks = self._lay_out(matrix.shape[:1], *words)
        return ptx.inline(
            emit, (matrix, self.matrix), *marks, result=ptx.Returned(matrix.shape, np.float32, self.matrix)
        )

    def gather_columns(self, ref: Ref, index: Array) -> Array:
        """`gather` of int32, for a vector that has one element for each column."""

        def emit(base: Register, index: np.ndarray) -> list[Register]:
            def load(at: Register) -> Register:
                loaded = ptx.load("global", ptx.element(base, at, 4), 0, ptx.vector_of(1, np.int32))
                return ptx.split(loaded)[0]

            return [ptx.join(*map(load, ptx.split(register))) for register in index]

        return ptx.inline(
            emit, (ref, READ), (index, self.columns), result=ptx.Returned(index.shape, np.int32, self.columns)
        )

    def take(self, ref: Ref, rows: Array, where: Array | bool, columns: Array, together: int) -> Array:
        """`load` for any `columns`. They must come in aligned runs of `together`, each a single access."""
        width = ref.shape[-1]
        size = ref.dtype.itemsize
        together = math.gcd(together, self.run, width, 16 // size)

        def emit(base: Register, rows: np.ndarray, where: np.ndarray, columns: np.ndarray) -> list[Register]:
            def load(start: Register, wanted: Register, column: Register) -> list[Register]:
                inside = arith.andi(wanted, ptx.below(column, ptx.constant(width)))
                kind = ptx.vector_of(together, ref.dtype)
                return ptx.split(ptx.load("global", ptx.element(start, column, size), 0, kind, inside))

            starts = [ptx.element(base, row, width * size) for row in to_scalars(rows)]
            return [
                ptx.join(*(x for column in ptx.split(run)[::together] for x in load(start, wanted, column)))
                for start, wanted in zip(starts, to_scalars(where), strict=True)
                for run in columns
            ]

        operands = *self._lay_out(rows.shape, rows, where), (columns, self.columns)
        result = ptx.Returned((len(rows), len(columns)), ref.dtype, self.matrix)
        return ptx.inline(emit, (ref, READ), *operands, result=result)

    def load(self, ref: Ref, rows: Array, where: Array | bool, columns: int, first: Array | int = 0) -> Array:
        """Rows of `ref`, taken as a matrix of its last axis, from column `first` on.

        The result is 0 past the last column of `ref`, and in the rows for which `where` is false.
        """
        first += self.first_column

        def emit(base: Register, rows: np.ndarray, where: np.ndarray, column: Register) -> list[Register]:
            kind = ptx.vector_of(self.run, ref.dtype)
            places = self.locate(ref, columns, isinstance(first, int), base, rows, where, column)
            return [ptx.load("global", address, offset, kind, inside) for address, offset, inside in places]

        operands = *self._lay_out(rows.shape, rows, where), (jnp.int32(first), SCALAR)
        result = ptx.Returned((len(rows), columns), ref.dtype, self.matrix)
        return ptx.inline(emit, (ref, READ), *operands, result=result)

    def store(
        self, ref: Ref, rows: Array, where: Array | bool, matrix: Array, first: Array | int = 0
    ) -> None:
        """The reverse of `load`."""
        first += self.first_column

        def emit(
            registers: np.ndarray, base: Register, rows: np.ndarray, where: np.ndarray, column: Register
        ) -> None:
            places = self.locate(ref, matrix.shape[1], isinstance(first, int), base, rows, where, column)
            for register, (address, offset, inside) in zip(registers.flat, places, strict=True):
                ptx.store("global", address, offset, register, inside)

        operands = *self._lay_out(rows.shape, rows, where), (jnp.int32(first), SCALAR)
        ptx.inline(emit, (matrix.astype(ref.dtype), self.matrix), (ref, WRITTEN), *operands)

    def locate(
        self,
        ref: Ref,
        columns: int,
        from_start: bool,
        base: Register,
        rows: np.ndarray,
        where: np.ndarray,
        first: Register,
        stop: int | None = None,
    ) -> list[tuple[Register, int, Register]]:
        """Each register's address, as a register and an offset, and whether it lies in the matrix.

        `from_start` promises that `first` is 0, which spares most of the checks on columns. Columns from
        `stop` on count as outside.
        """
        width = ref.shape[-1]
        stop = stop or width
        size = ref.dtype.itemsize
        column = arith.addi(self.corner()[1], first)
        places = []
        for row, wanted in zip(to_scalars(rows), to_scalars(where), strict=True):
            address = ptx.element(ptx.element(base, column, size), row, width * size)
            for offset in self.list_spans(columns):
                inside = wanted
                if not from_start or offset + self.span > stop:
                    inside = arith.andi(wanted, ptx.below(column, ptx.constant(max(stop - offset, 0))))
                places.append((address, offset * size, inside))
        return places


def to_scalars(registers: Register | np.ndarray) -> list[Register]:
    """A thread's elements of a scalar, or of a vector that has one element in each register."""
    if not isinstance(registers, np.ndarray):
        return [registers]
    return [ptx.split(register)[0] for register in registers]
