"""nanotron's attention on jax_kv's flash-attn functions, beside the same lines on flash-attn's."""

import pytest
import torch

from parity_tests.harness.grid import brief, on_cpu_kernel, on_gpu_kernel, on_xla, repeated_after
from parity_tests.harness.layers import LayerCase
from parity_tests.harness.nanotron import check_port

MQA = LayerCase(kv_heads=1, short_chunk=False)
GQA = LayerCase(dtype=torch.float16, window=24, short_chunk=False)


@pytest.mark.parametrize(
    ("case", "implementation"),
    on_xla([GQA])
    + repeated_after(1, on_cpu_kernel([MQA], pytest.mark.exhaustive))
    + on_gpu_kernel([brief(MQA)], pytest.mark.full_grid),
)
def test_the_port(judge, case, implementation):
    check_port(judge, case, implementation)
