"""The back ends that a test runs over."""

import os

import jax
import pytest

from tests import internals

# If the kernel was not built, its tests fail with the reason. `make test` runs the fastest instruction set.
FASTEST, *SLOWER = internals.INSTRUCTION_SETS or ["baseline"]
NATIVE = [
    pytest.param(FASTEST, marks=[pytest.mark.native]),
    *(pytest.param(name, marks=[pytest.mark.native, pytest.mark.exhaustive]) for name in SLOWER),
]
# The interpreter takes seconds to compile each shape, so `make test` runs it only where a test names it.
GPU_KERNELS = pytest.param("kernel", marks=[pytest.mark.kernel, pytest.mark.exhaustive])
WITHOUT_GPU_KERNEL = ["xla", *NATIVE]
EVERY = [*WITHOUT_GPU_KERNEL, GPU_KERNELS]

# None wraps the CPU kernel, so that XLA can stand in for it.
WITH_AND_WITHOUT_THE_KERNEL = pytest.mark.parametrize(
    "name", ["xla", pytest.param(None, marks=pytest.mark.native)]
)

# For a `jax.distributed` process. On CPUs, JAX's collectives hang with a warm compilation cache.
DISTRIBUTED = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}


def resolve(name):
    """The GPU kernels run on a GPU. Elsewhere they are interpreted, or emulated if a card is named."""
    if name == "kernel" and (card := os.environ.get("JAX_KV_EMULATED_CARD")):
        from tests.kernel.emulated import EmulatedBackend

        return EmulatedBackend.of(card)
    if name == "kernel":
        return "pallas" if jax.default_backend() == "gpu" else "pallas_interpret"
    return internals.CpuBackend(name) if name in (FASTEST, *SLOWER) else name
