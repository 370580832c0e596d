"""Compiling to machine code for a GPU that is not here. A process can do so for one architecture only."""

import contextlib
import dataclasses
import functools
import io
import os
import pathlib
import re
import tempfile
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from jax_kv.backends.mosaic.tiles import Gpu

GPUS = {
    "a100": Gpu("NVIDIA A100", (8, 0), 108, 166_912),
    "a10": Gpu("NVIDIA A10", (8, 6), 72, 101_376),
    "l4": Gpu("NVIDIA L4", (8, 9), 58, 101_376),
    "h100": Gpu("NVIDIA H100", (9, 0), 132, 232_448),
    "b200": Gpu("NVIDIA B200", (10, 0), 148, 232_448),
    "rtx6000": Gpu("NVIDIA RTX PRO 6000", (12, 0), 188, 101_376),
}


def devices(gpu, count=1):
    major, minor = gpu.capability
    capability = {"major": major, "minor": minor}
    if major >= 9:
        capability["feature_extension"] = "ACCELERATED_FEATURES"
    device = {
        "core_count": gpu.multiprocessors,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": gpu.shared_memory,
        "shared_memory_per_core": gpu.shared_memory + 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.5,
        "l2_cache_size": 40 * 2**20,
        "memory_bandwidth": 2 * 10**12,
        "device_memory_size": 80 * 10**9,
        "cuda_compute_capability": capability,
    }
    config = {
        "gpu_device_info": device,
        "platform_name": '"CUDA"',
        "device_description_str": f'"{gpu.name}"',
        "dnn_version_info": {"major": 9, "minor": 20},
    }
    return topologies.get_topology_desc(
        platform="cuda", target_config=_text(config), topology=f"1x1x{count}"
    ).devices


def _text(message):
    return " ".join(
        f"{k} {{ {_text(v)} }}" if isinstance(v, dict) else f"{k}: {v}" for k, v in message.items()
    )


@dataclasses.dataclass
class Build:
    """What the compilers made of one program."""

    hlo: str
    aliased_bytes: int
    temporary_bytes: int
    ptx: dict  # For each kernel's name.
    spilled_bytes: int
    registers: int
    shared_bytes: int


def build(function, args, device, donate=()):
    """`args` are shapes. Those without a sharding are put on `device`."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    here = jax.NamedSharding(jax.sharding.Mesh(np.array([device]), ("one",)), jax.P())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding or here), args)
    with tempfile.TemporaryDirectory() as folder, jax.default_device(device):
        os.environ.update(MOSAIC_GPU_DUMP_TO=folder, MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_PTXAS="1")
        with (
            mock.patch.object(plgpu, "kernel", functools.partial(plgpu.kernel, debug=True)),
            contextlib.redirect_stdout(io.StringIO()) as modules,
        ):
            compiled = jax.jit(function, donate_argnums=donate).lower(*args).compile()
        reports = "".join(path.read_text() for path in pathlib.Path(folder).glob("*.ptxas"))
        sources = [path.read_text() for path in pathlib.Path(folder).glob("*.ptx")]
    memory = compiled.memory_analysis()
    return Build(
        hlo=compiled.as_text(),
        aliased_bytes=memory.alias_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
        ptx={re.search(r"\.entry jax_kv_([a-z]+)", source)[1]: source for source in sources},
        spilled_bytes=max(map(int, re.findall(r"(\d+) bytes spill stores", reports)), default=0),
        registers=max(map(int, re.findall(r"Used (\d+) registers", reports)), default=0),
        shared_bytes=max(
            map(int, re.findall(r"dynamic_shared_memory_size %c(\d+)", modules.getvalue())), default=0
        ),
    )
