"""The NNX and linen layers beside torch_ref's padded attention, with the same weights."""

import pytest
import torch

from parity_tests.harness.grid import brief, on_every_backend, spread
from parity_tests.harness.layers import LayerCase, check_layer

WINDOWED = LayerCase("nnx", window=24, short_chunk=False)
COVER = [
    WINDOWED,
    LayerCase("nnx", kv_heads=1, dtype=torch.float32, rotary_fraction=0.5, window=24, ring=24),
    LayerCase("linen", kv_heads=4, head_dim=80, use_bias=False, page_size=16, short_chunk=False),
]
KERNEL = [brief(LayerCase("linen", kv_heads=1, dtype=torch.float16, page_size=16))]
AXES = {
    "flavour": ["nnx", "linen"],
    "kv_heads": [4, 2, 1],
    "dtype": [torch.float16, torch.bfloat16],
    "head_dim": [64, 80, 128],
    "rotary_fraction": [1.0, 0.5],
    "window": [None, 24],
    "page_size": [None, None, 32],
}
FULL = [LayerCase(**values) for values in spread(AXES, crossed=("flavour", "kv_heads", "dtype"))]


@pytest.mark.parametrize(("case", "implementation"), on_every_backend(COVER, KERNEL, FULL))
def test_layer(judge, case, implementation):
    check_layer(judge, case, implementation)
