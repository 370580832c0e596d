"""Shared memory on a card: swizzled matrices, scales and barriers, filled by `cp.async`."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxlib.mlir.dialects import arith

from jax_kv.backends.gpu.warp import ptx
from jax_kv.backends.gpu.warp.kernel import PIECE, BarrierBuffer, MatrixBuffer, Ref, ScaleBuffer
from jax_kv.backends.gpu.warp.lanes import Grid, Lanes, to_scalars
from jax_kv.backends.gpu.warp.ptx import READ, SCALAR, Layout, Register

Addresses = Callable[[int, int], tuple[Register, int]]


def _address_of(ref: Ref) -> Array:
    return ptx.inline(
        lambda base: arith.trunci(ptx.integer(), base), (ref, READ), result=ptx.Returned((), np.int32, SCALAR)
    )


def _copy(target: Register, offset: int, source: Register, shift: int, size: int, wanted: Register) -> None:
    """A `cp.async` of `size` bytes. If `wanted` is false, nothing is read, and zeros are written."""
    count = arith.select(wanted, ptx.constant(size), ptx.constant(0))
    form = "cg.shared.global.L2::128B" if size == 16 else "ca.shared.global"
    ptx.asm(f"cp.async.{form} [$0+{offset}], [$1+{shift}], {size}, $2;", target, source, count)


class Matrices:
    """Matrices in the layout that `wgmma` reads, which also spares `ldmatrix` any bank conflict.

    Each is a row-major grid of *atoms* of 8 rows by `swizzle` bytes. Inside an atom, the number of a 16-byte
    cell is XORed with the number of its 128-byte line.
    """

    def __init__(self, shape: MatrixBuffer, ref: Ref):
        self.shape = shape
        self._base = _address_of(ref)

    def address_of(self, stage: Array, row: Array | int = 0) -> tuple[Array, Layout]:
        """The address of a row that is a multiple of 8, as an operand of `ptx.inline`."""
        return self._base + (stage * self.shape.rows + row) * self.shape.row_bytes, SCALAR

    def map_addresses(self, start: Register, row: Register, byte: Register) -> Addresses:
        """While lowering: a function from a move down and across to the address of this thread's bytes.

        The thread begins at `row` and `byte`. Neither shares a bit with any move, so XOR can add a move.
        """
        width = self.shape.swizzle
        row_bytes = self.shape.row_bytes
        cell_bits = (width // 16 - 1) << 4
        atom, row = ptx.divide(row, 8)
        inside = ptx.linear((row, width), (byte, 1))
        twist = arith.andi(arith.shrui(inside, ptx.constant(3)), ptx.constant(cell_bits))
        own = ptx.linear((start, 1), (atom, 8 * row_bytes), (arith.xori(inside, twist), 1))
        moved = functools.cache(lambda bits: arith.xori(own, ptx.constant(bits)))

        def address(down: int, across: int) -> tuple[Register, int]:
            inside = down % 8 * width + across % width
            atom_offset = down // 8 * 8 * row_bytes + across // width * 8 * width
            return moved(inside ^ ((inside >> 3) & cell_bits)), atom_offset

        return address

    def copy(
        self, stage: Array, first: Array | int, source: Ref, rows: Array, where: Array, columns: range
    ) -> None:
        """Starts to copy `rows` and `columns` of `source` to the rows from `first` on. The rest are zeros."""
        grid = Grid(*self.shape.lanes)
        size = self.shape.dtype.itemsize

        def emit(start: Register, skip: Register, base: Register, *operands: np.ndarray) -> None:
            targets = self.locate(grid, len(rows), start, skip)
            index, wanted = operands
            zero = ptx.constant(0)
            sources = grid.locate(source, self.shape.columns, True, base, index, wanted, zero, len(columns))
            for target, (address, shift, inside) in zip(targets, sources, strict=True):
                _copy(*target, address, shift + columns.start * size, grid.run * size, inside)

        place = self._place(stage, first, len(rows))
        ptx.inline(emit, *place, (source, READ), (rows, grid.rows), (where, grid.rows))

    def store(self, stage: Array, matrix: Array, grid: Grid, first: Array | int = 0) -> None:
        """Writes the rows from `first` on."""

        def emit(start: Register, skip: Register, registers: np.ndarray) -> None:
            places = self.locate(grid, len(matrix), start, skip)
            for place, register in zip(places, registers.flat, strict=True):
                ptx.store("shared", *place, register)

        place = self._place(stage, first, len(matrix))
        ptx.inline(emit, *place, (matrix.astype(self.shape.dtype), grid.matrix))

    def _place(self, stage: Array, first: Array | int, rows: int) -> list[ptx.Operand]:
        """`locate`'s `start` and `skip`, for so many rows from `first` on, which is a multiple of `rows`."""
        if rows >= 8:
            return [self.address_of(stage, first), (0, SCALAR)]
        return [self.address_of(stage, first & -8), (first & 7, SCALAR)]

    def load(self, stage: Array, grid: Grid) -> Array:
        rows = self.shape.rows

        def emit(start: Register) -> list[Register]:
            kind = ptx.vector_of(grid.run, self.shape.dtype)
            return [ptx.load("shared", *place, kind) for place in self.locate(grid, rows, start)]

        result = ptx.Returned((rows, self.shape.columns), self.shape.dtype, grid.matrix)
        return ptx.inline(emit, self.address_of(stage), result=result)

    def locate(
        self, grid: Grid, rows: int, start: Register, skip: Register | None = None
    ) -> list[tuple[Register, int]]:
        """While lowering: the address and offset of each register of a matrix, `skip` rows below `start`."""
        row, column = grid.corner()
        if skip is not None:
            row = arith.addi(row, skip)
        size = self.shape.dtype.itemsize
        address = self.map_addresses(start, row, ptx.linear((column, size)))
        moves = range(0, self.shape.row_bytes, grid.span * size)
        return [address(down, across) for down in range(0, rows, grid.down) for across in moves]


class Scales:
    """Each piece has 16 scales for its keys, and then 16 for its values."""

    def __init__(self, shape: ScaleBuffer, ref: Ref):
        self._keys = shape.keys
        self._base = _address_of(ref)

    def copy(self, stage: Array, first: Array | int, source: Ref, index: Array, where: Array) -> None:
        """Starts to copy a piece's 32 scales from the flattened `source`."""

        def emit(start: Register, base: Register, index: np.ndarray, where: np.ndarray) -> None:
            address = ptx.element(base, to_scalars(index)[0], 4)
            _copy(ptx.linear((start, 1), (ptx.lane(), 4)), 0, address, 0, 4, to_scalars(where)[0])

        start = self._base + (stage * self._keys + first) * 8
        ptx.inline(emit, (start, SCALAR), (source, READ), (index, Lanes().rows), (where, Lanes().rows))

    def load(self, stage: Array, plane: int, grid: Grid) -> Array:
        """The scales of the keys (plane 0) or of the values (plane 1), one for each column of `grid`."""

        def emit(start: Register) -> list[Register]:
            address = ptx.linear((start, 1), (grid.corner()[1], 4))
            kind = ptx.vector_of(grid.run, np.float32)
            offsets = (key + key // PIECE * PIECE + plane * PIECE for key in range(0, self._keys, grid.span))
            return [ptx.load("shared", address, 4 * offset, kind) for offset in offsets]

        start = self._base + stage * self._keys * 8
        return ptx.inline(emit, (start, SCALAR), result=ptx.Returned((self._keys,), np.float32, grid.columns))


class Barriers:
    """`mbarrier`s, on sm_90. A stage's barrier is used once for every `stages` tiles."""

    def __init__(self, shape: BarrierBuffer, ref: Ref):
        self._shape = shape
        self._base = _address_of(ref)

    def initialise(self) -> None:
        """One warp calls this, and then the block synchronises."""

        def emit(base: Register) -> None:
            address = ptx.linear((base, 1), (ptx.lane(), 8))
            exists = ptx.below(ptx.lane(), ptx.constant(self._shape.stages))
            ptx.asm(f"@$1 mbarrier.init.shared.b64 [$0], {self._shape.arrivals};", address, exists)

        ptx.inline(emit, (self._base, SCALAR))

    def arrive(self, tile: Array | int) -> None:
        self._issue("mbarrier.arrive.shared.b64 _, [$0];", tile)

    def arrive_after_copies(self, tile: Array) -> None:
        """Each thread arrives when the copies that it has started so far have landed."""
        self._issue("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", tile)

    def wait(self, tile: Array | int) -> None:
        retry = "retry: mbarrier.try_wait.parity.shared.b64 done, [$0], $1; @!done bra retry;"
        self._issue(f"{{ .reg .pred done; {retry} }}", tile)

    def _issue(self, text: str, tile: Array | int) -> None:
        def emit(base: Register, tile: Register) -> None:
            phase, stage = ptx.divide(tile, self._shape.stages)
            ptx.asm(text, ptx.linear((base, 1), (stage, 8)), ptx.divide(phase, 2)[1])

        ptx.inline(emit, (self._base, SCALAR), (jnp.int32(tile), SCALAR))
