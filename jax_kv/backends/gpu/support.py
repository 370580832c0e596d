"""Which cards and which versions of JAX run the kernels.

The kernels use parts of Mosaic that any release of JAX may change.
"""

import dataclasses
import operator
import types

import jax

from jax_kv.backends import switches

TESTED = ("0.11.2", "0.12.1")  # The versions that `pyproject.toml` pins for the kernels' tests.
_OLDEST = (0, 11, 2)
_ARCHITECTURES = {(8, 0), (8, 6), (8, 7), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)}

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


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # The most bytes that one block may ask for.
    overlaps_launches: bool = False  # Whether the kernels use programmatic dependent launch.
    hopper_prefill: bool = False  # Whether prefill may use specialised tiles.

    @classmethod
    def of(cls, device: jax.Device) -> "Gpu | str":
        """The description of a JAX device, or why the kernel does not run on it."""
        if device.platform not in ("gpu", "cuda") or not str(device.compute_capability)[:1].isdigit():
            return f"the GPU kernel needs an NVIDIA GPU, but the default device is {device.device_kind}"
        major, minor = map(int, device.compute_capability.split("."))
        if (major, minor) not in _ARCHITECTURES:
            return f"the GPU kernel supports sm_80 to sm_121, but {device.device_kind} is sm_{major}{minor}"
        chosen = switches.read()
        return cls(
            device.device_kind,
            (major, minor),
            device.core_count,
            device.shared_memory_per_block_optin,
            overlaps_launches=major >= 9 and not chosen.disable_dependent_launch,
            hopper_prefill=major == 9 and not chosen.disable_hopper_prefill,
        )


def find_obstacle(*, by_default: bool) -> str | None:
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
