"""A mesh of four CPU devices, and the kernels that run on each device's part of a cache."""

import jax
import pytest
from jax import P

BOTH = P("data", None, "model")
KERNELS = [
    pytest.param("cpu", marks=pytest.mark.native),
    pytest.param("pallas_interpret", marks=[pytest.mark.kernel, pytest.mark.exhaustive]),
]


def mesh_of(*types):
    return jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu"))
