"""Which versions of JAX run the GPU kernels. They use parts of Mosaic that any release may change."""

import operator
import types

import jax

TESTED = ("0.11.2", "0.12.1")  # The versions that `pyproject.toml` pins for the kernels' tests.
_OLDEST = (0, 11, 2)

# All that the kernels take from `jax.experimental.mosaic.gpu` and `jax.experimental.pallas.mosaic_gpu`.
PARTS = (
    "mgpu.FragmentedArray",
    "mgpu.bitwidth",
    "mgpu.c",
    "mgpu.thread_idx",
    "mgpu.utils.bitcast",
    "mgpu.utils.dtype_to_ir_type",
    "mgpu.utils.memref_ptr",
    "mgpu.warp_idx",
    "plgpu.CompilerParams",
    "plgpu.Layout.TILED",
    "plgpu.Layout.WG_SPLAT",
    "plgpu.LoweringSemantics.Lane",
    "plgpu.RefType",
    "plgpu.Replicated",
    "plgpu.SMEM",
    "plgpu.ShapeDtypeStruct",
    "plgpu.Tiling",
    "plgpu.griddepcontrol_launch_dependents",
    "plgpu.griddepcontrol_wait",
    "plgpu.inline_mgpu",
    "plgpu.kernel",
    "plgpu.layout_cast",
    "plgpu.set_max_registers",
)


def obstacle(*, by_default: bool) -> str | None:
    """Why this JAX does not run the kernels, if it does not. By name, they are tried on any newer JAX."""
    version = jax.__version__
    if jax.__version_info__ < _OLDEST:
        return f"the GPU kernel needs JAX {TESTED[0]} or newer (on Python 3.12+), but this is JAX {version}"
    tested = f"the GPU kernel is tested on JAX {' and '.join(TESTED)}"
    if by_default and version not in TESTED:
        return f"{tested}, but this is JAX {version} (implementation='pallas' tries it all the same)"
    try:
        from jax.experimental.mosaic import gpu as mgpu
        from jax.experimental.pallas import mosaic_gpu as plgpu

        operator.attrgetter(*PARTS)(types.SimpleNamespace(mgpu=mgpu, plgpu=plgpu))
    except (ImportError, AttributeError) as error:
        return f"{tested}, and needs a part of Mosaic that this JAX {version} lacks ({error})"
    return None
