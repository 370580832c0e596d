import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(params=["xla", pytest.param("kernel", marks=pytest.mark.kernel)])
def implementation(request):
    """Each back end: the kernel runs for real on a GPU, and is interpreted (detecting races) elsewhere."""
    if request.param == "xla":
        return "xla"
    return "pallas" if jax.default_backend() == "gpu" else "pallas_interpret"
