"""The two products of attention for one warp, by `mma`, with the keys or values read by `ldmatrix`.

Eight-bit numbers are widened in registers, between the two instructions. `ldmatrix` gives a lane four
neighbouring features of them rather than two, so the queries and the output then have runs of four.

An `mma` has 16 rows. With 8 queries, the other 8 rows take other features, which halves the registers.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from jax_kv.backends.gpu.warp import ptx
from jax_kv.backends.gpu.warp.kernel import DEALT_BYTES, PIECE
from jax_kv.backends.gpu.warp.lanes import Grid
from jax_kv.backends.gpu.warp.ptx import Register
from jax_kv.backends.gpu.warp.shared import Matrices

SCORES = Grid(8, 2)


def score(queries: Array, keys: Matrices, stage: Array, grid: Grid) -> Array:
    """float32 `queries @ keys.T`, over the `grid`'s features. There are 8 queries, or a multiple of 16."""
    rows = len(queries)

    def emit(start: Register, part: Register, registers: np.ndarray) -> list[Register]:
        pairs = np.array(
            [[pair for register in row for pair in _to_pairs(register)] for row in registers], object
        )
        lefts = np.split(pairs, pairs.shape[1] // 2, axis=1)
        if rows == 8:  # Two k-blocks share an operand, each in 8 of its rows.
            lefts = [
                np.concatenate([lefts[n & ~1], lefts[min(n | 1, len(lefts) - 1)]]) for n in range(len(lefts))
            ]
        return _score(rows, lefts.__getitem__, keys, start, queries.dtype, part, grid.parts)

    result = ptx.Returned((rows, keys.shape.rows), np.float32, SCORES.matrix)
    operands = keys.address_of(stage), (grid.part, ptx.SCALAR), (queries, grid.matrix)
    return ptx.inline(emit, *operands, result=result)


def score_staged(queries: Matrices, which: Array, keys: Matrices, stage: Array, grid: Grid) -> Array:
    """`score` for queries in shared memory, which are loaded as they are needed."""
    rows = queries.shape.rows

    def emit(start: Register, part: Register, first: Register) -> list[Register]:
        places = np.array(queries.locate(grid, rows, first), object).reshape(rows // 8, -1, 4 // grid.run, 2)
        kind = ptx.vector_of(grid.run, queries.shape.dtype)

        def left(k_block: int) -> np.ndarray:
            loaded = [
                ptx.load("shared", address, offset, kind)
                for address, offset in places[:, k_block].reshape(-1, 2)
            ]
            return np.reshape([_to_pairs(register) for register in loaded], (-1, 2))

        return _score(rows, functools.cache(left), keys, start, queries.shape.dtype, part, grid.parts)

    result = ptx.Returned((rows, keys.shape.rows), np.float32, SCORES.matrix)
    operands = keys.address_of(stage), (grid.part, ptx.SCALAR), queries.address_of(which)
    return ptx.inline(emit, *operands, result=result)


def _score(
    rows: int,
    left: Callable[[int], np.ndarray],
    keys: Matrices,
    start: Register,
    dtype: np.dtype,
    part: Register,
    parts: int,
) -> list[Register]:
    """`left` gives the queries' registers for each *k-block*, which is the 16 features of one `mma`."""
    upper, line = ptx.divide(ptx.lane(), 16)
    cell, line = ptx.divide(line, 8)
    own_byte = ptx.linear((cell, 16), (part, DEALT_BYTES))
    address = keys.map_addresses(start, ptx.linear((line, 1), (upper, 8)), own_byte)
    banks = 2 if rows == 8 else 1  # K-blocks that share an operand have sums of their own.
    sums = np.tile(np.array([ptx.single(0)] * 2), (banks, banks * rows // 8, keys.shape.rows // 8, 1))
    for byte in range(0, keys.shape.row_bytes // parts, 32):
        for key in range(0, keys.shape.rows, PIECE):
            words = _ldmatrix(*address(key, byte * parts), "")
            for tile, half in enumerate((words[:2], words[2:]), key // 8):
                rights = np.reshape([_widen(word, keys.shape.dtype, dtype) for word in half], (-1, 2))
                for k_block, right in enumerate(rights, byte // 32 * len(rights)):
                    _mma(sums[k_block % banks, :, tile], left(k_block), right, dtype)
    total = np.frompyfunc(arith.addf, 2, 1)(sums[0, 0], sums[1, 1]) if rows == 8 else sums[0]
    return [ptx.join(*pair) for pair in total.reshape(-1, 2)]


def accumulate(acc: Array, weights: Array, values: Matrices, stage: Array, grid: Grid) -> Array:
    """`acc + weights @ values`, for as many of the `grid`'s features as `acc` has."""
    dtype = weights.dtype
    own_bytes = acc.shape[1] * values.shape.dtype.itemsize

    def emit(start: Register, part: Register, acc: np.ndarray, weights: np.ndarray) -> list[Register]:
        cell, line = ptx.divide(ptx.lane(), 16)
        address = values.map_addresses(start, line, ptx.linear((cell, 16), (part, DEALT_BYTES)))
        sums = np.array([[ptx.split(register) for register in row] for row in acc], object)
        pairs = np.array([[ptx.to_words(register)[0] for register in row] for row in weights], object)

        def add(key: int, tile: int, numbers: slice, right: np.ndarray) -> None:
            target = sums[:, tile]
            left = pairs[:, key // 8 : key // 8 + 2]
            if len(sums) == 1:  # Two tiles of features share the 16 rows, and each is given zeros in turn.
                target = sums[0, tile & ~1 : (tile | 1) + 1]
                left = np.roll([left[0], [ptx.constant(0)] * 2], tile, axis=0)
            _mma(target[:, numbers], left, right, dtype)

        for key in range(0, values.shape.rows, PIECE):
            for byte in range(0, own_bytes, 32):
                words = _ldmatrix(*address(key, byte * grid.parts), ".trans")
                for tile, half in enumerate((words[:2], words[2:]), byte // 16):
                    rights = np.array([_widen(word, values.shape.dtype, dtype) for word in half]).T
                    for nth, right in enumerate(rights):  # Of 8-bit values: the even features, then the odd.
                        add(key, tile, slice(nth, None, len(rights)), right)
        return [ptx.join(*run) for run in sums.reshape(-1, grid.run)]

    operands = values.address_of(stage), (grid.part, ptx.SCALAR), (acc, grid.matrix), (weights, SCORES.matrix)
    return ptx.inline(emit, *operands, result=ptx.Returned(acc.shape, np.float32, grid.matrix))


def to_type_name(dtype: np.dtype) -> str:
    return "bf16" if dtype == jnp.bfloat16 else "f16"


def _ldmatrix(address: Register, offset: int, modifier: str) -> list[Register]:
    text = f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {ptx.format_operands(0, 4)}, [$4+{offset}];"
    return ptx.asm(text, address, results=[ptx.integer()] * 4)


def _mma(sums: np.ndarray, left: np.ndarray, right: np.ndarray, dtype: np.dtype) -> None:
    """Adds to `sums` in place. `sums` and `left` have two registers for each 8 rows."""
    name = to_type_name(dtype)
    operands = (ptx.format_operands(*each) for each in ((0, 4), (4, 4), (8, 2), (10, 4)))
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32 {', '.join(operands)};"
    for rows in (slice(top, top + 2) for top in range(0, len(sums), 2)):
        added = ptx.asm(text, *left[rows].T.flat, *right, *sums[rows].flat, results=[ir.F32Type.get()] * 4)
        sums[rows] = np.array(added, object).reshape(2, 2)


def _to_pairs(register: Register) -> list[Register]:
    """A run of 16-bit numbers as words. A run of four is paired as `_widen` pairs bytes."""
    numbers = ptx.split(register)
    if len(numbers) == 2:
        return ptx.to_words(register)
    return [ptx.to_words(ptx.join(*numbers[first::2]))[0] for first in (0, 1)]


def _widen(word: Register, stored: np.dtype, dtype: np.dtype) -> list[Register]:
    """16-bit numbers as they are. Of four bytes, the pair 0 and 2, then the pair 1 and 3.

    Bytes are widened by bit operations, since conversions are far slower. The result is exact, but divided by
    `WIDENED_OVER`.
    """
    if stored.itemsize == 2:
        return [word]
    if stored == np.int8:
        return [_from_int8(low, dtype) for low in (word, arith.shrui(word, ptx.constant(8)))]
    return [_from_fp8(high, dtype) for high in (arith.shli(word, ptx.constant(8)), word)]


def _from_int8(word: Register, dtype: np.dtype) -> Register:
    """The low byte of each half becomes a mantissa, and then the float's leading bit is subtracted."""
    if dtype == jnp.float16:  # 16 + (n + 128) / 64, less 18.
        return _fma(_mask(word, 0x00FF, "xor", 0x4C80), _repeat(0x3C00), _repeat(0xCC80), dtype)
    # A bfloat16 has room for 7 bits: 2 + (n & 127) / 64, less 2, or less 4 once the sign is in the exponent.
    return _fma(_mask(word, 0x0080, "or", 0x4000), _repeat(0xBF80), _mask(word, 0x007F, "or", 0x4000), dtype)


def _from_fp8(word: Register, dtype: np.dtype) -> Register:
    """The high byte of each half moves into the wider type's fields, which changes the exponent's bias."""
    shift = 1 if dtype == jnp.float16 else 4
    size = arith.andi(arith.shrui(word, ptx.constant(shift)), _repeat(0x7F00 >> shift))
    moved = _mask(word, 0x8000, "or", size)
    return moved if dtype == jnp.float16 else _fma(moved, _repeat(0x7780), _repeat(0x8000), dtype)  # 2^112


def _repeat(bits: int) -> Register:
    return ptx.constant(int(np.uint32(bits * 0x10001).view(np.int32)))


def _mask(word: Register, kept: int, operation: str, other: Register | int) -> Register:
    """`word & kept`, combined with `other`, in one instruction."""
    other = _repeat(other) if isinstance(other, int) else other
    text = f"lop3.b32 $0, $1, $2, $3, {0xEA if operation == 'or' else 0x6A};"
    return ptx.asm(text, word, _repeat(kept), other, results=[ptx.integer()])[0]


def _fma(a: Register, b: Register, c: Register, dtype: np.dtype) -> Register:
    return ptx.asm(f"fma.rn.{to_type_name(dtype)}x2 $0, $1, $2, $3;", a, b, c, results=[ptx.integer()])[0]
