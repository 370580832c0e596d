"""How a kernel is described: its body, its operands and its shared memory.

A record of operands is typed as it is outside a kernel, where it holds `Array`s. The body gets the same
record with a `Ref` in place of each array, and reads it only through the warp's primitives. An output is
typed as an `Array` too, though it is only a shape until the launch. So one class serves in all three places.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar, cast

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_kv.backends.gpu.support import Gpu

if TYPE_CHECKING:
    from jax_kv.backends.gpu.warp.warp import Warp

PIECE = 16  # The keys of one copy, and of one `mma`. No page is smaller, so a piece lies in one page.
DEALT_BYTES = 32  # Warps that split the features take turns at this many stored bytes: one `ldmatrix`.
# Widening an 8-bit number by bit operations divides it by this. The key is the storage dtype; uint8 is fp8.
WIDENED_OVER = {"int8": 64.0, "uint8": 256.0}

Inputs = TypeVar("Inputs")
Updated = TypeVar("Updated")
Outputs = TypeVar("Outputs")
Shared = TypeVar("Shared")
MatricesT = TypeVar("MatricesT")
ScalesT = TypeVar("ScalesT")
BarriersT = TypeVar("BarriersT")


class Ref(Protocol):
    """An array in memory, as a body sees it: a `ptx.View` on a card, and a JAX ref in the interpreter."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def ndim(self) -> int: ...

    @property
    def size(self) -> int: ...


def declare_output(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Stands for an array that a launch is to allocate."""
    return cast(Array, jax.ShapeDtypeStruct(shape, dtype))


class Kernel(NamedTuple, Generic[Inputs, Updated, Outputs, Shared]):
    """Every warp calls `body(warp, inputs, updated, outputs, shared)`. The last four are pytrees."""

    name: str
    body: Callable[["Warp", Inputs, Updated, Outputs, Shared], None]
    blocks: int
    warps: int = 4  # In a block.
    shared: object = None  # A pytree of `Buffer`s. The body gets each one's memory, from `shared.py`.
    # Lets the next kernel start early and wait on the card (programmatic dependent launch). Set it only if
    # that kernel is ours: XLA's kernels use non-coherent loads, which ptxas may move above the wait. So an
    # output that XLA may read must first pass an `optimization_barrier`, with the last launch's results.
    # Whether launches do overlap is up to XLA and the driver. In a CUDA graph on JAX 0.11.2 they may not.
    launches_dependents: bool = False


class Machine(Protocol):
    """A card, or the interpreter."""

    @property
    def gpu(self) -> Gpu: ...

    def launch(
        self,
        kernel: Kernel[Inputs, Updated, Outputs, Shared],
        inputs: Inputs,
        updated: Updated,
        outputs: Outputs,
    ) -> tuple[Updated, Outputs]:
        """Returns `updated`, changed in place, and the arrays that `outputs` declares.

        An array that is in both `inputs` and `updated` would be copied.
        """


@contextlib.contextmanager
def plain_numerics() -> Iterator[None]:
    """The settings that the kernels are written for, whatever the caller's are."""
    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@dataclasses.dataclass(frozen=True)
class MatrixBuffer:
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
        if self.dtype == np.float32:
            return 32  # Scores move in rows of 32 bytes, which would share banks in wider atoms.
        return next(width for width in (128, 64, 32) if self.row_bytes % width == 0)

    @property
    def lanes(self) -> tuple[int, int]:
        """`down` and `run` of the `Grid` in which each lane moves 16 bytes, next to its neighbour's."""
        return 32 * 16 // self.swizzle, 16 // self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.stages * self.rows * self.row_bytes


@dataclasses.dataclass(frozen=True)
class ScaleBuffer:
    """For each stage of a quantised cache, the scales of `keys` keys and of their values."""

    stages: int
    keys: int

    @property
    def nbytes(self) -> int:
        return self.stages * 2 * self.keys * 4


@dataclasses.dataclass(frozen=True)
class BarrierBuffer:
    """One barrier for each stage. A phase ends when `arrivals` threads have arrived."""

    stages: int
    arrivals: int

    @property
    def nbytes(self) -> int:
        return 8 * self.stages


Buffer = MatrixBuffer | ScaleBuffer | BarrierBuffer


class Stages(NamedTuple, Generic[MatricesT, ScalesT]):
    """A pipeline's shared memory: `Buffer`s outside a kernel, and the memory itself inside one."""

    keys: MatricesT
    values: MatricesT | None  # None if they are read from `keys`, as MLA's can be.
    scales: ScalesT | None  # For a quantised cache.
    products: MatricesT | None  # If warps split the features: a stage for each warp's part of the scores.
    queries: MatricesT | None  # A stage for each warp's queries, unless they go straight to its registers.


class PrefillMemory(NamedTuple, Generic[MatricesT, ScalesT, BarriersT]):
    """Like `Stages`, with what else prefill needs. Only specialised warps have barriers."""

    stages: Stages[MatricesT, ScalesT]
    filled: BarriersT | None = None  # A stage's copies have landed.
    drained: BarriersT | None = None  # Every warp has finished reading a stage.
