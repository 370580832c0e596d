"""`load_model` beside each of the three designs: logits, and every layer's cache."""

from dataclasses import replace

import pytest
import torch

from parity_tests.harness.grid import on_every_backend
from parity_tests.harness.models import ModelCase, check_model

WINDOWED = ModelCase("starcoder2", window=24)
COVER = [
    WINDOWED,
    ModelCase("gpt_neox", dtype=torch.float32),
    ModelCase("llama", dtype=torch.float16, ring=64),  # torch_ref rolls its cache past 64 tokens.
    ModelCase("gemma", kv_heads=1, page_size=16, sliced=False),
]
KERNEL = [ModelCase("starcoder2", kv_heads=1, window=24, ring=24, layers=1)]
FULL = [
    replace(case, dtype=dtype, layers=3)
    for case in COVER + KERNEL
    for dtype in (torch.float16, torch.bfloat16)
]


@pytest.mark.parametrize(
    ("case", "implementation"), on_every_backend(COVER, KERNEL, FULL, interpreted_in_ci=1)
)
def test_model(judge, case, implementation):
    check_model(judge, case, implementation)
