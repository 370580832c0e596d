"""What makes the XLA back end slow to compile for a GPU. Run as a module, this prints the count."""

import re

import jax
import jax.numpy as jnp
import pytest

import jax_kv
from tests import hlo
from tests.kernel import absent_gpu
from tests.kernel.process import run
from tests.ptxsim import cards

pytestmark = [pytest.mark.kernel, pytest.mark.exhaustive]


def count_reductions_in_largest_fusion():
    jax.config.update("jax_enable_compilation_cache", False)
    shape = {"batch_size": 8, "capacity": 1024, "num_kv_heads": 8, "head_dim": 128}
    cache = jax.eval_shape(lambda: jax_kv.KVCache.create(**shape, quantize="int8"))
    token = jax.ShapeDtypeStruct((8, 1, 8, 128), jnp.bfloat16)

    def decode(cache, query, key, value):
        return jax_kv.attend(query, key, value, cache, implementation="xla")

    (device,) = cards.devices(cards.CARDS["h100"], 1)
    computations = re.split(r"\n}\n", absent_gpu.build(decode, (cache, token, token, token), device, 0).hlo)
    return max([name for name, _ in hlo.operations(each)].count("reduce") for each in computations)


def test_int8_decode_fuses_no_long_chain_of_reductions():
    """The time to compile a fusion grows steeply with such a chain. Rounding a key has one of five sums."""
    assert 0 < int(run(__name__, JAX_DISABLE_MOST_OPTIMIZATIONS="0")) < 5


if __name__ == "__main__":
    print(count_reductions_in_largest_fusion())
