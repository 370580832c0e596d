"""Checking that a compiled program updates a donated cache without copying it."""

import pytest

from tests import hlo, internals

LARGE = {"batch_size": 4, "capacity": 65_536, "num_kv_heads": 4, "head_dim": 64}

# None wraps the CPU kernel, so that XLA can stand in for it.
WITH_AND_WITHOUT_THE_KERNEL = pytest.mark.parametrize(
    "name", ["xla", pytest.param(None, marks=pytest.mark.native)]
)


def assert_in_place(program, cache):
    memory, data = program.memory_analysis(), internals.storage_of(cache)
    assert memory.alias_size_in_bytes >= cache.nbytes
    assert memory.temp_size_in_bytes < 0.01 * max(cache.nbytes, 2**28)  # The large cache's bytes in bf16.
    assert not hlo.moves(program.as_text(), data.size // data.shape[1])
