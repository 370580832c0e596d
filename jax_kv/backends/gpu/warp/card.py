"""Launching a kernel on a card."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_kv.backends.gpu.tiles import Gpu
from jax_kv.backends.gpu.warp import buffers, ptx, shared
from jax_kv.backends.gpu.warp.kernel import Kernel, plain_numerics
from jax_kv.backends.gpu.warp.ptx import View
from jax_kv.backends.gpu.warp.warp import Warp

_IN_SHARED_MEMORY: dict[type, Any] = {
    buffers.Matrices: shared.Matrices,
    buffers.Scales: shared.Scales,
    buffers.Barriers: shared.Barriers,
}
_SETTINGS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    approx_math=True,
    unsafe_no_auto_barriers=True,  # They would span four warps, which here go their own ways.
    reduction_scratch_bytes=0,
)


@dataclasses.dataclass(frozen=True)
class Card:
    gpu: Gpu

    def launch(self, kernel: Kernel, inputs: Any, updated: Any, outputs: Any) -> tuple[Any, Any]:
        (changed, updated_tree), (shapes, output_tree) = map(jax.tree.flatten, (updated, outputs))
        structure = jax.tree.structure((inputs, updated, outputs))

        def body(warp: Warp, views: list[View], memory: Any) -> None:
            read, written, results = jax.tree.unflatten(structure, views)
            kernel.body(warp, read, written, results, memory)

        changed, results = _Launch(self.gpu, kernel, body, shapes)(jax.tree.leaves(inputs), changed)
        return jax.tree.unflatten(updated_tree, changed), jax.tree.unflatten(output_tree, results)


class _Mapped(NamedTuple):
    """An axis that `vmap` has put in front of the arrays. All have it, except for some of the inputs."""

    size: int
    inputs: list[bool]


class _Launch(NamedTuple):
    """A kernel as a function of flat lists. Under `vmap` its grid grows, so it still works in place."""

    gpu: Gpu
    kernel: Kernel
    body: Callable[[Warp, list[View], Any], None]
    shapes: list[jax.ShapeDtypeStruct]
    axes: tuple[_Mapped, ...] = ()

    def __call__(self, inputs: list[Array], updated: list[Array]) -> tuple[list[Array], list[Array]]:
        function = jax.custom_batching.custom_vmap(self._call)
        function.def_vmap(self._call_mapped)
        return function(inputs, updated)

    def _call_mapped(self, size: int, mapped: Any, inputs: list[Array], updated: list[Array]) -> Any:
        updated = [x if has else lax.broadcast(x, (size,)) for x, has in zip(updated, mapped[1], strict=True)]
        results = self._replace(axes=(_Mapped(size, mapped[0]), *self.axes))(inputs, updated)
        return results, jax.tree.map(lambda _: True, results)

    def _call(self, inputs: list[Array], updated: list[Array]) -> tuple[list[Array], list[Array]]:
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
                compiler_params=_SETTINGS,
            )(*inputs, *refs)
            return [jax.freeze(ref) for ref in refs], list(results)

    def _body(self, *refs: Any) -> None:
        if self.gpu.overlaps_launches:  # A kernel may start early, so it touches no array before this.
            plgpu.griddepcontrol_wait()
            if self.kernel.launches_dependents:
                plgpu.griddepcontrol_launch_dependents()
        block = lax.axis_index("block")
        places = []
        for axis in self.axes:
            places.append((axis, lax.rem(block, axis.size)))
            block = lax.div(block, axis.size)

        def view(nth: int, ref: Any) -> View:
            axes = 0
            slab = jnp.int32(0)
            for axis, at in places:
                if nth >= len(axis.inputs) or axis.inputs[nth]:
                    axes = axes + 1
                    slab = slab * axis.size + at
            return View(ref, ref.shape[axes:], slab)

        wanted, tree = jax.tree.flatten(self.kernel.shared)
        arrays = refs[: len(refs) - len(wanted)]
        scratch = refs[len(refs) - len(wanted) :]
        memory = [
            _IN_SHARED_MEMORY[type(each)](each, View(ref, ref.shape))
            for each, ref in zip(wanted, scratch, strict=True)
        ]
        warp = Warp(block, ptx.inline(mgpu.warp_idx, result=((), np.int32, ptx.SCALAR)), self.kernel.warps)
        self.body(warp, [view(*each) for each in enumerate(arrays)], jax.tree.unflatten(tree, memory))
