"""`jax_kv.flash_attn_with_kvcache` over flash-attn's own grid, and the arguments that its grid leaves out."""

from dataclasses import replace

import pytest
import torch

from parity_tests.harness.devices import device
from parity_tests.harness.flash import FlashCase, check_flash
from parity_tests.harness.function import KVCACHE
from parity_tests.harness.grid import (
    exhaustive_after,
    in_full_grid,
    on_cpu_kernel,
    on_gpu_kernel,
    on_xla,
    repeated_after,
    spread,
)

SIZES = [(1, 128), (1, 339), (3, 1024), (64, 800), (64, 256), (3, 799), (64, 2048), (128, 128)]
LONG_SIZES = [(16, 20_000), (1, 131_072), (16, 131_072)]
# A value that is listed twice is dealt twice as often, which leaves cases that every provider can run.
AXES = {
    "size": SIZES + LONG_SIZES,
    "head_dim": [32, 59, 64, 80, 128, 256],
    "kv_heads": [6, 3, 1],
    "dtype": [torch.float16, torch.bfloat16],
    "new": [
        {"append": "none"},
        {"append": "same"},
        {"append": "fewer"},
        {"append": "same", "rotary": (1.0, "pairs")},
        {"append": "same", "rotary": (0.5, "halves")},
        {"append": "fewer", "rotary": (0.5, "pairs")},
        {"append": "fewer", "rotary": (1.0, "halves")},
    ],
    "layout": ["plain", "plain", "leftpad", "batch_idx", "batch_idx+leftpad", 256],
    "causal": [True, False],
    "window": [(-1, -1), (-1, -1), (-1, -1), (37, 0), (100, 9), (70, -1), (-1, 2)],
    "alibi": [None, None, None, None, "heads", "rows"],
    "softcap": [0.0, 0.0, 0.0, 0.0, 2.0],
    "scale": [None, None, 0.2],
    "num_splits": [0, 1, 3],
    "lse": [True, True, False],
}


def grid(axes, **options):
    return [FlashCase(**values.pop("new"), **values) for values in spread(axes, **options)]


def affordable(case, *, interpreted=False):
    """The longest caches get fewer or smaller heads, to fit in float64. The interpreter gets short rows."""
    if device() == "cuda":
        if case.size[1] * case.kv_heads * case.head_dim > 2**24:
            case = replace(case, head_dim=min(case.head_dim, 128), kv_heads=1)
        return case
    if case.size in LONG_SIZES:
        case = replace(case, head_dim=32, kv_heads=1)
    return replace(case, longest=max(case.size[0], 150)) if interpreted else case


# What flash-attn's signature allows and its grid never tries, and what only jax_kv takes.
CORNERS = [
    FlashCase(lengths="none", append="none", causal=False, layout="leftpad", kv_heads=1),
    FlashCase(lengths="int", append="more", causal=False, rotary=(1.0, "pairs"), layout=16, kv_heads=1),
]
FLOAT32 = [
    FlashCase(dtype=torch.float32, size=(5, 339), rotary=(0.5, "halves"), window=(37, 0), layout=32),
    FlashCase(dtype=torch.float32, head_dim=59, alibi="rows", softcap=2.0, causal=False, layout="batch_idx"),
]
# The interpreter gets short rows, so sizes that differ only in their slots would test nothing new.
KERNEL_AXES = AXES if device() == "cuda" else AXES | {"size": [(1, 339), (3, 799), (64, 256), (16, 131_072)]}
XLA_COVER = [affordable(case) for case in grid(AXES)]
XLA = XLA_COVER + CORNERS + FLOAT32
KERNEL_COVER = [affordable(case, interpreted=True) for case in grid(KERNEL_AXES, seed=1)]
FULL = [affordable(case, interpreted=True) for case in grid(AXES, crossed=("size", "head_dim", "kv_heads"))]


@pytest.mark.parametrize(
    ("case", "implementation"),
    exhaustive_after(2, on_xla(XLA))
    + exhaustive_after(3, on_cpu_kernel(XLA))
    # `tests/kernel` emulates every option. The first three add fp16, odd and wide heads, and a rotated chunk.
    + exhaustive_after(1, repeated_after(3, on_gpu_kernel(KERNEL_COVER + CORNERS)))
    + in_full_grid(FULL),
)
def test_flash_function(judge, case, implementation):
    check_flash(judge, case, implementation)


@pytest.mark.function_grid(KVCACHE, XLA, FULL)
def test_your_function(judge, function, case):
    check_flash(judge, case, function)


@pytest.mark.parametrize(
    ("axes", "cases"), [(AXES, XLA_COVER), (KERNEL_AXES, KERNEL_COVER)], ids=["xla", "kernel"]
)
def test_the_covering_grid_holds_every_value_of_every_axis(axes, cases):
    for axis, values in axes.items():
        for value in values:
            wanted = value if axis == "new" else {axis: value}
            assert any(replace(case, **wanted) == case for case in cases), wanted
