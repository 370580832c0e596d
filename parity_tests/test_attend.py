"""`jax_kv.attend` with every argument, on plain, ring, paged and quantised caches."""

from dataclasses import replace

import pytest
import torch

from parity_tests.harness.attend import AttendCase, check_attend
from parity_tests.harness.devices import device
from parity_tests.harness.grid import in_full_grid, on_kernel, on_xla, spread

AXES = {
    "kind": [
        {},
        {"layer": 2},
        {"ring": 24},  # Shorter than a chunk.
        {"page_size": 16},
        {"quantize": "int8"},
        {"quantize": "fp8", "page_size": 64},
        {"quantize": "int8", "ring": 70},
    ],
    "heads": [(6, 6), (6, 3), (6, 1)],
    "head_dim": [64, 80, 96, 128, 256],
    "dtype": [torch.float16, torch.bfloat16],
    "padding": ["left", "right", "anywhere"],
    "scale": [None, None, 0.2],
    "window": [None, None, 19],
    "softcap": [None, None, None, 2.0],
    "extra": [None, None, None, "alibi_heads", "alibi_rows", "sinks"],
    "short_chunk": [True, False, False],
}


def grid(**options):
    return [AttendCase(**values.pop("kind"), **values) for values in spread(AXES, **options)]


XLA = [*grid(seed=0), AttendCase(dtype=torch.float32, head_dim=59, padding="anywhere", extra="sinks")]
KERNEL = grid(seed=1)
if device() == "cpu":  # The interpreter goes the whole way once.
    KERNEL = [AttendCase(heads=(6, 1)), *(replace(case, steps=2, short_chunk=False) for case in KERNEL)]
FULL = grid(crossed=("kind", "head_dim"))


@pytest.mark.parametrize(("case", "implementation"), on_xla(XLA) + on_kernel(KERNEL) + in_full_grid(FULL))
def test_attend(judge, case, implementation):
    check_attend(judge, case, implementation)
