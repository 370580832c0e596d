import os
from pathlib import Path

import jax
import pytest

from tests.backends import EVERY, NATIVE, WITHOUT_GPU_KERNEL, resolve

jax.config.update("jax_num_cpu_devices", 4)
if "JAX_KV_EMULATED_CARD" in os.environ:
    # Each device's callback holds one of XLA's threads, and runs a program that needs others.
    os.environ["PJRT_NPROC"] = "16"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Finds the oracle's exhaustive cases that run on a slower instruction set, or in the interpreter."""
    for item in (item for item in items if item.path.parent.name == "core"):
        marks = [mark.name for mark in item.iter_markers()]
        if marks.count("exhaustive") + ("kernel" in marks and "implementation" in item.fixturenames) > 1:
            item.add_marker("repeated")
    # The longest tests start first, or one worker would end with them while the other stood idle.
    items.sort(key=lambda item: item.path.name != "test_emulated.py")


@pytest.fixture(scope="module", autouse=True)
def _room_for_more_programs():
    """Every compiled program takes memory mappings, and XLA aborts at Linux's limit of 65,530."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and len(mappings.read_bytes().splitlines()) > 25_000:
        jax.clear_caches()


@pytest.fixture(params=EVERY)
def implementation(request):
    """Each back end, and the CPU kernel once for each instruction set that this machine has."""
    return resolve(request.param)


@pytest.fixture(params=WITHOUT_GPU_KERNEL)
def quick_implementation(request):
    """The back ends that are fast enough, without a GPU, for long rows and many steps."""
    return resolve(request.param)


@pytest.fixture(params=NATIVE)
def native(request):
    return resolve(request.param)
