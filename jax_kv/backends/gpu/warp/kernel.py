"""The description of a kernel, and the protocol by which a card or the interpreter launches it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax

from jax_kv.backends.gpu.tiles import Gpu

if TYPE_CHECKING:
    from jax_kv.backends.gpu.warp.warp import Warp


class Kernel(NamedTuple):
    """Every warp calls `body(warp, inputs, updated, outputs, shared)`, with refs in place of the arrays."""

    name: str
    body: Callable[["Warp", Any, Any, Any, Any], None]
    blocks: int
    warps: int = 4  # In a block.
    shared: Any = None  # A pytree of `buffers`.
    # Lets the next kernel start early and wait on the card (programmatic dependent launch). Set it only if
    # that kernel is ours: XLA's kernels use non-coherent loads, which ptxas may move above the wait. So an
    # output that XLA may read must first pass an `optimization_barrier`, with the last launch's results.
    launches_dependents: bool = False


class Machine(Protocol):
    @property
    def gpu(self) -> Gpu: ...

    def launch(self, kernel: Kernel, inputs: Any, updated: Any, outputs: Any) -> tuple[Any, Any]:
        """Returns `updated`, changed in place, and new arrays of the shapes in `outputs`. All are pytrees."""


@contextlib.contextmanager
def plain_numerics() -> Iterator[None]:
    """The settings that the kernels are written for, whatever the caller's are."""
    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
