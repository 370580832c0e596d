"""The two things that differ between architectures: copies into shared memory, and matrix products.

| GPU | Copies | Products |
|---|---|---|
| sm_80, 86, 89 | `cp.async` | `mma` |
| sm_90 | TMA | `wgmma` for tiles of 64 queries, `mma` for smaller ones |
| sm_100, 120 | TMA | `mma` |

The interpreter has neither `cp.async` nor `mma`. There, TMA and `jnp.dot` stand in for them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_kv.backends.mosaic import interpreter
from jax_kv.backends.mosaic.tiles import Gpu, Tiles

Ref = Any


def shared(shape: tuple[int, ...], dtype: Any, *, parts: int = 1) -> Any:
    """Shared memory for the tensor cores, swizzled as widely as rows of that many equal `parts` allow."""
    itemsize = np.dtype(dtype).itemsize
    swizzle = next(width for width in (128, 64, 32) if shape[-1] * itemsize % (parts * width) == 0)
    tiling = plgpu.TilingTransform((8, swizzle // itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))  # type: ignore[abstract]


class AsyncCopies:
    """Asynchronous copies into the stages of a pipeline, `per_stage` of them for each."""

    def __init__(self, gpu: Gpu, stages: int, per_stage: int):
        self._interpreted, self._tma = gpu.interpreted, gpu.has_tma or gpu.interpreted
        self._stages, self._per_stage = stages, per_stage

    def barriers(self) -> Any:
        return plgpu.Barrier(num_arrivals=self._per_stage, num_barriers=self._stages) if self._tma else None

    def start(self, name: str, source: Ref, starts: tuple, target: Ref, barriers: Ref, stage: Array) -> None:
        """Fills `target` `[rows, columns]` from a three-dimensional `source`."""
        rows, columns = target.shape
        if self._interpreted:
            shape, sizes = source.shape, (1, rows, columns)
            jax.debug.callback(
                lambda *at: interpreter.observe_copy(name, shape, [*map(int, at)], sizes), *starts
            )
        window = source.at[starts[0], pl.ds(starts[1], rows), pl.ds(starts[2], columns)]
        if self._tma:
            plgpu.copy_gmem_to_smem(window, target, barriers.at[stage])
        else:
            plgpu.copy_gmem_to_smem(window, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

    def wait(self, barriers: Ref, stage: Array, in_flight: Array) -> None:
        """Waits for the oldest of the `in_flight` stages."""
        if self._tma:
            plgpu.barrier_wait(barriers.at[stage])
            return
        # This counts copies, not stages, so once the pipeline stops being refilled it must wait for all.
        full = in_flight == self._stages
        pl.when(full)(lambda: plgpu.wait_gmem_to_smem((self._stages - 1) * self._per_stage))
        pl.when(~full)(lambda: plgpu.wait_gmem_to_smem(0))

    def release(self) -> None:
        """Orders our reads and writes of a stage before its refill.

        `cp.async` needs no fence, only the barrier that Mosaic puts before every copy.
        """
        if self._tma:
            plgpu.commit_smem()


class Matmul:
    """Matrix products of operands in shared memory, and the register layout of their results."""

    def __init__(self, gpu: Gpu, tiles: Tiles, dtype: Any):
        self.wgmma = gpu.capability == (9, 0) and tiles.block_q == 64
        self._interpreted, self._dtype, self._warps = gpu.interpreted, dtype, tiles.block_q // 16
        self.layout = plgpu.Layout.WGMMA if self.wgmma else self._mma(plgpu.Layout.MMA_ACC)

    def _mma(self, operand: Callable[..., Any]) -> Any:
        return operand(self._dtype, m_warps=self._warps)

    def publish(self) -> None:
        """Orders our stores to shared memory before the products that read them."""
        if self.wgmma:
            plgpu.commit_smem()

    def add(self, accumulator: Array, left: Ref, right: Ref, *, transposed: bool = False) -> Array:
        """`accumulator + left @ right`, or `@ right.T`. On return its operands may be reused."""
        if self.wgmma:

            def product(registers: Ref) -> None:
                plgpu.wgmma(registers, left, right.transpose((1, 0)) if transposed else right)

            return pl.run_state(product)(plgpu.ACC.init(accumulator))
        if self._interpreted:
            return accumulator + jnp.dot(
                left[...], right[...].T if transposed else right[...], preferred_element_type=jnp.float32
            )
        a = plgpu.load(left, layout=self._mma(plgpu.Layout.MMA_LHS))
        b = plgpu.load(
            right.transpose((1, 0)) if transposed else right, layout=self._mma(plgpu.Layout.MMA_RHS)
        )
        return plgpu.mma(accumulator, a, b)


def full(shape: tuple[int, ...], value: float, layout: Any) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def iota(shape: tuple[int, ...], axis: int, layout: Any) -> Array:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, axis), layout)


def per_row(vector: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(vector, like.shape, [0])
