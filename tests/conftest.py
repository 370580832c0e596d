import gc
import os
from pathlib import Path

import jax
import pytest

from tests.backends import EVERY, NATIVE, SLOWER, WITHOUT_GPU_KERNEL, resolve

jax.config.update("jax_num_cpu_devices", 4)
if "JAX_KV_EMULATED_CARD" in os.environ:
    # Each device's callback holds one of XLA's threads, and runs a program that needs others.
    os.environ["PJRT_NPROC"] = "16"


# The emulator runs every case of the GPU kernels in `tests/core`. These also hold the interpreter to account.
_ALSO_INTERPRETED = {
    "test_prefill_then_a_chunk_then_decode",
    "test_the_gpu_kernels_step_every_kind",
    "test_windows_left_padding_and_rows_that_see_nothing",
    "test_every_back_end_gives_the_output_and_gradients",
    "test_vmap_over_caches",
    "test_x64_with_strict_promotion",
}
# These files reach each loop and format of the CPU kernel. Nothing else depends on its instruction set.
_ON_EVERY_INSTRUCTION_SET = {"test_attend.py", "test_flash.py", "test_quantised.py"}


def _is_repeated(item):
    """Whether CI leaves out this case of `tests/core` in the interpreter or on a slower instruction set."""
    if item.path.parent.name != "core" or not hasattr(item, "callspec"):
        return False
    backend = item.callspec.params.get("implementation") or item.callspec.params.get("quick_implementation")
    # Such a back end brings one of these marks, so a second is the case's own.
    is_rare = len(list(item.iter_markers("exhaustive"))) > 1
    if backend == "kernel":
        return is_rare or item.originalname not in _ALSO_INTERPRETED
    return backend in SLOWER and (is_rare or item.path.name not in _ON_EVERY_INSTRUCTION_SET)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _is_repeated(item):
            item.add_marker("repeated")
    # The longest tests start first, or one worker would end with them while the other stood idle.
    items.sort(key=lambda item: item.path.name != "test_emulated.py")


class RoomForMorePrograms:
    """Every compiled program takes memory mappings, and XLA aborts at Linux's limit of 65,530."""

    mappings = Path("/proc/self/maps")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call):
        # Counting takes milliseconds, so it is left out after the many tests that compile next to nothing.
        slow = call.when == "call" and call.duration > 0.2
        if slow and self.mappings.exists() and self.mappings.read_bytes().count(b"\n") > 40_000:
            jax.clear_caches()
            gc.collect()


def pytest_configure(config):
    # Unlike a hook in this file, a plugin sees the tests in `parity_tests` too.
    config.pluginmanager.register(RoomForMorePrograms())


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
