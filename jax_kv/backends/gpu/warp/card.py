"""Launching a kernel on a card."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_kv.backends.gpu.support import Gpu
from jax_kv.backends.gpu.warp import ptx, shared
from jax_kv.backends.gpu.warp.kernel import (
    Buffer,
    Inputs,
    Kernel,
    MatrixBuffer,
    Outputs,
    Ref,
    ScaleBuffer,
    Shared,
    Updated,
    plain_numerics,
)
from jax_kv.backends.gpu.warp.ptx import View
from jax_kv.backends.gpu.warp.warp import Warp

_Memory = shared.Matrices | shared.Scales | shared.Barriers
_Arrays = tuple[list[Array], list[Array]]  # The updated arrays, and the outputs.

_COMPILER_PARAMS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    approx_math=True,
    unsafe_no_auto_barriers=True,  # They would span four warps, which here go their own ways.
    reduction_scratch_bytes=0,
)


@dataclasses.dataclass(frozen=True)
class Card:
    gpu: Gpu

    def launch(
        self,
        kernel: Kernel[Inputs, Updated, Outputs, Shared],
        inputs: Inputs,
        updated: Updated,
        outputs: Outputs,
    ) -> tuple[Updated, Outputs]:
        changed, updated_tree = jax.tree.flatten(updated)
        shapes, output_tree = jax.tree.flatten(outputs)
        shared_tree = jax.tree.structure(kernel.shared)
        structure = jax.tree.structure((inputs, updated, outputs))

        def body(warp: Warp, views: list[View], memory: list[_Memory]) -> None:
            read, written, results = jax.tree.unflatten(structure, views)
            kernel.body(warp, read, written, results, jax.tree.unflatten(shared_tree, memory))

        changed, results = _FlatKernel(self.gpu, kernel, body, shapes)(jax.tree.leaves(inputs), changed)
        return jax.tree.unflatten(updated_tree, changed), jax.tree.unflatten(output_tree, results)


class _Mapped(NamedTuple):
    """An axis that `vmap` has put in front of the arrays. All have it, except for some of the inputs."""

    size: int
    inputs: list[bool]


class _FlatKernel(NamedTuple):
    """A kernel as a function of flat lists. Under `vmap` its grid grows, so it still works in place."""

    gpu: Gpu
    kernel: Kernel
    body: Callable[[Warp, list[View], list[_Memory]], None]
    shapes: list[jax.ShapeDtypeStruct]
    axes: tuple[_Mapped, ...] = ()

    def __call__(self, inputs: list[Array], updated: list[Array]) -> _Arrays:
        function = jax.custom_batching.custom_vmap(self._call)
        function.def_vmap(self._call_mapped)
        return function(inputs, updated)

    def _call_mapped(
        self, size: int, mapped: list[list[bool]], inputs: list[Array], updated: list[Array]
    ) -> tuple[_Arrays, object]:
        updated = [x if has else lax.broadcast(x, (size,)) for x, has in zip(updated, mapped[1], strict=True)]
        results = self._replace(axes=(_Mapped(size, mapped[0]), *self.axes))(inputs, updated)
        return results, jax.tree.map(lambda _: True, results)

    def _call(self, inputs: list[Array], updated: list[Array]) -> _Arrays:
        kernel = self.kernel
        sizes = tuple(axis.size for axis in self.axes)
        with plain_numerics():
            refs = [jax.new_ref(array) for array in updated]
            results = plgpu.kernel(
                self._body,
                out_type=[jax.ShapeDtypeStruct(sizes + each.shape, each.dtype) for each in self.shapes],
                scratch_types=[
                    plgpu.SMEM((each.nbytes // 4,), jnp.int32) for each in jax.tree.leaves(kernel.shared)
                ],
                grid=(math.prod(sizes) * kernel.blocks,),
                grid_names=("block",),
                num_threads=kernel.warps // 4,
                thread_name="warpgroup",
                kernel_name=f"jax_kv_{kernel.name}",
                compiler_params=_COMPILER_PARAMS,
            )(*inputs, *refs)
            return [jax.freeze(ref) for ref in refs], list(results)

    def _body(self, *refs: Ref) -> None:
        if self.gpu.overlaps_launches:  # A kernel may start early, so it touches no array before this.
            plgpu.griddepcontrol_wait()
            if self.kernel.launches_dependents:
                plgpu.griddepcontrol_launch_dependents()
        block = lax.axis_index("block")
        places = []
        for axis in self.axes:
            places.append((axis, lax.rem(block, axis.size)))
            block = lax.div(block, axis.size)

        def view(nth: int, ref: Ref) -> View:
            """This block's share of the `nth` array, without the axes that `vmap` added."""
            axes = 0
            slab = jnp.int32(0)
            for axis, at in places:
                if nth >= len(axis.inputs) or axis.inputs[nth]:
                    axes += 1
                    slab = slab * axis.size + at
            return View(ref, ref.shape[axes:], slab)

        wanted = jax.tree.leaves(self.kernel.shared)
        arrays = refs[: len(refs) - len(wanted)]
        scratch = refs[len(refs) - len(wanted) :]
        memory = [_wrap_shared(each, View(ref, ref.shape)) for each, ref in zip(wanted, scratch, strict=True)]
        index = ptx.inline(mgpu.warp_idx, result=ptx.Returned((), np.int32, ptx.SCALAR))
        warp = Warp(block, index, self.kernel.warps)
        self.body(warp, [view(*each) for each in enumerate(arrays)], memory)


def _wrap_shared(buffer: Buffer, ref: View) -> _Memory:
    if isinstance(buffer, MatrixBuffer):
        return shared.Matrices(buffer, ref)
    if isinstance(buffer, ScaleBuffer):
        return shared.Scales(buffer, ref)
    return shared.Barriers(buffer, ref)
