import jax
import pytest

from tests.backends import EVERY, NATIVE, WITHOUT_GPU_KERNEL, resolve

jax.config.update("jax_num_cpu_devices", 4)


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
