"""The two products of attention for a warpgroup of sm_90, by `wgmma`. Each warp holds 16 of the 64 rows.

They are asynchronous: a result may only be passed to `wait`, and its operands stay in use until then.
"""

import numpy as np
from jax import Array
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from jax_kv.backends.gpu.warp import ptx
from jax_kv.backends.gpu.warp.kernel import PIECE
from jax_kv.backends.gpu.warp.mma import SCORES, to_type_name
from jax_kv.backends.gpu.warp.ptx import Register
from jax_kv.backends.gpu.warp.shared import Matrices

_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


def start_scores(queries: Matrices, first: Array, keys: Matrices, stage: Array) -> Array:
    """Starts float32 `queries @ keys.T`. Each warp's queries are a stage, from the `first` on."""
    count = keys.shape.rows
    width = keys.shape.swizzle

    def emit(left: Register, right: Register) -> np.ndarray:
        ptx.asm("wgmma.fence.sync.aligned;")
        sums: list[Register] = []
        for byte in range(0, keys.shape.row_bytes, 32):
            offset = byte // width * 8 * width + byte % width
            operands = _describe(queries, left, offset), _describe(keys, right, offset)
            trailing = f"${count // 2}, ${count // 2 + 1}, {int(bool(sums))}, 1, 1, 0, 0"
            text = _format_instruction(keys, count, trailing)
            fresh = [ir.F32Type.get()] * (count // 2 - len(sums))  # Only the first product has no sums yet.
            sums = ptx.asm(text, *operands, updated=sums, results=fresh)
        ptx.asm("wgmma.commit_group.sync.aligned;")
        return _to_matrix(sums)

    result = ptx.Returned((16, count), np.float32, SCORES.matrix)
    return ptx.inline(emit, queries.address_of(first), keys.address_of(stage), result=result)


def start_accumulating(acc: Array, weights: Array, values: Matrices, stage: Array) -> Array:
    """Starts `acc + weights @ values`."""
    dim = values.shape.columns
    text = _format_instruction(
        values, dim, f"{ptx.format_operands(dim // 2, 4)}, ${dim // 2 + 4}, 1, 1, 1, 1"
    )

    def emit(start: Register, acc: np.ndarray, weights: np.ndarray) -> np.ndarray:
        # An empty instruction pins each register, so that the compiler computes it before the fence.
        sums = ptx.asm("", updated=_to_sums(acc))
        pairs = ptx.asm("", updated=[ptx.to_words(register)[0] for register in weights.T.flat])
        ptx.asm("wgmma.fence.sync.aligned;")
        for key in range(0, values.shape.rows, PIECE):
            right = _describe(values, start, key * values.shape.row_bytes)
            sums = ptx.asm(text, *pairs[key // 4 : key // 4 + 4], right, updated=sums)
        ptx.asm("wgmma.commit_group.sync.aligned;")
        return _to_matrix(sums)

    operands = values.address_of(stage), (acc, SCORES.matrix), (weights, SCORES.matrix)
    return ptx.inline(emit, *operands, result=ptx.Returned(acc.shape, np.float32, SCORES.matrix))


def wait(result: Array, later: int = 0) -> Array:
    """The finished result. `later` products were started after it, and may run on."""

    def emit(registers: np.ndarray) -> np.ndarray:
        ptx.asm(f"wgmma.wait_group.sync.aligned {later};")
        return _to_matrix(ptx.asm("", updated=_to_sums(registers)))

    return ptx.inline(
        emit, (result, SCORES.matrix), result=ptx.Returned(result.shape, np.float32, SCORES.matrix)
    )


def fence() -> None:
    """Makes the writes to shared memory that this thread has seen visible to `wgmma`."""
    ptx.inline(lambda: ptx.asm("fence.proxy.async.shared::cta;"))


def _format_instruction(right: Matrices, columns: int, operands: str) -> str:
    name = to_type_name(right.shape.dtype)
    sums = ptx.format_operands(0, columns // 2)
    return f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{name}.{name} {sums}, {operands};"


def _describe(matrices: Matrices, start: Register, offset: int) -> Register:
    """The address, the bytes from an atom to the next across and to the next down, and the swizzle."""
    width = matrices.shape.swizzle
    row_bytes = matrices.shape.row_bytes
    low = ptx.linear((ptx.divide(start, 16)[0], 1), plus=offset // 16 + (8 * width // 16 << 16))
    high = np.uint32(8 * row_bytes // 16 + (_SWIZZLE_CODES[width] << 30)).view(np.int32)
    return arith.ori(arith.extui(ptx.integer(64), low), ptx.constant(int(high) << 32, 64))


def _to_sums(matrix: np.ndarray) -> list[Register]:
    return [number for register in matrix.T.flat for number in ptx.split(register)]


def _to_matrix(sums: list[Register]) -> np.ndarray:
    return np.array([ptx.join(*sums[n : n + 2]) for n in range(0, len(sums), 2)], object).reshape(-1, 2).T
