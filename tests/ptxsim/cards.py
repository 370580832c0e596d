"""GPUs that JAX can compile for, though none is here."""

import dataclasses
import functools
from typing import Any

from jax.experimental import topologies


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # The most that one block may ask for.


CARDS = {
    "a100": Card("NVIDIA A100", (8, 0), 108, 166_912),
    "a10": Card("NVIDIA A10", (8, 6), 72, 101_376),
    "l4": Card("NVIDIA L4", (8, 9), 58, 101_376),
    "h100": Card("NVIDIA H100", (9, 0), 132, 232_448),
    "b200": Card("NVIDIA B200", (10, 0), 148, 232_448),
    "rtx6000": Card("NVIDIA RTX PRO 6000", (12, 0), 188, 101_376),
}


@functools.cache
def devices(card: Card, count: int = 1) -> tuple[Any, ...]:
    """Compile-only devices. A process may describe any cards, but Mosaic compiles for one architecture."""
    major, minor = card.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    # XLA builds CUDA graphs only if the three versions are recent enough.
    target = f"""
        platform_name: "CUDA"
        device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 20 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
            core_count: {card.multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.5
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            registers_per_block_limit: 65536 registers_per_core_limit: 65536
            shared_memory_per_block: 49152 shared_memory_per_block_optin: {card.shared_bytes}
            shared_memory_per_core: {card.shared_bytes + 1024}
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            l2_cache_size: 41943040 memory_bandwidth: 2000000000000 device_memory_size: 80000000000
            driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
        }}
    """
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{count}")
    return tuple(topology.devices)
