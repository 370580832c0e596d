"""The back ends that a test runs over."""

import os

import jax
import pytest

from tests import internals

# If the kernel was not built, its tests fail with the reason. `make test` runs the fastest instruction set.
NATIVE = [
    pytest.param(name, marks=[pytest.mark.native, *[pytest.mark.extra] * (nth > 0)])
    for nth, name in enumerate(internals.INSTRUCTION_SETS or ["baseline"])
]
WITHOUT_GPU_KERNEL = ["xla", *NATIVE]
# The interpreter takes seconds to compile each shape, so `make test` runs it only where a test names it.
EVERY = [*WITHOUT_GPU_KERNEL, pytest.param("kernel", marks=[pytest.mark.kernel, pytest.mark.exhaustive])]


def resolve(name):
    """The GPU kernels run on a GPU. Elsewhere they are interpreted, or emulated if a card is named."""
    if name == "kernel" and (card := os.environ.get("JAX_KV_EMULATED_CARD")):
        from tests.kernel.emulated import EmulatedBackend

        return EmulatedBackend.of(card)
    if name == "kernel":
        return "pallas" if jax.default_backend() == "gpu" else "pallas_interpret"
    return name if name == "xla" else internals.CpuBackend(name)
