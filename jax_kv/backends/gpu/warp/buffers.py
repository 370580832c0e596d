"""What a kernel asks of shared memory."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

PIECE = 16  # The keys of one copy, and of one `mma`. No page is smaller, so a piece lies in one page.
# Widening an 8-bit number by bit operations divides it by this. The key is the storage dtype; uint8 is fp8.
WIDENED_OVER = {"int8": 64.0, "uint8": 256.0}


@dataclasses.dataclass(frozen=True)
class Matrices:
    """`stages` matrices for the tensor cores."""

    stages: int
    rows: int
    columns: int
    dtype: np.dtype

    @property
    def row_bytes(self) -> int:
        return self.columns * self.dtype.itemsize

    @property
    def swizzle(self) -> int:
        """The width of the swizzle: the bytes of a row that lie together in shared memory."""
        return next(width for width in (128, 64, 32) if self.row_bytes % width == 0)

    @property
    def lanes(self) -> tuple[int, int]:
        """`down` and `run` of the `Grid` in which each lane moves 16 bytes, next to its neighbour's."""
        return 32 * 16 // self.swizzle, 16 // self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.stages * self.rows * self.row_bytes


@dataclasses.dataclass(frozen=True)
class Scales:
    """For each stage of a quantised cache, the scales of `keys` keys and of their values."""

    stages: int
    keys: int

    @property
    def nbytes(self) -> int:
        return self.stages * 2 * self.keys * 4


@dataclasses.dataclass(frozen=True)
class Barriers:
    """One barrier for each stage. A phase ends when `arrivals` threads have arrived."""

    stages: int
    arrivals: int

    @property
    def nbytes(self) -> int:
        return 8 * self.stages


class Stages(NamedTuple):
    """A pipeline's buffers outside a kernel, and the memory itself inside one."""

    keys: Any
    values: Any
    scales: Any
