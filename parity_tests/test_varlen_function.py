"""`jax_kv.flash_attn_varlen_func` and its gradients over flash-attn's own grid, and `bert_padding`."""

import importlib
from dataclasses import replace

import jax
import pytest
import torch

import jax_kv
from parity_tests.harness.devices import Random, device, to_jax, to_torch
from parity_tests.harness.function import VARLEN
from parity_tests.harness.grid import (
    exhaustive_after,
    on_cpu_kernel,
    on_gpu_kernel,
    on_xla,
    repeated_after,
    spread,
)
from parity_tests.harness.varlen import VarlenCase, check_varlen

SIZES = [(1, 147), (113, 203), (128, 217), (113, 211), (108, 256), (256, 512), (512, 256)]
LONG_SIZES = [(1024, 1024), (1023, 1024), (1024, 1023), (2048, 2048)]
# A value that is listed twice is dealt twice as often, which leaves cases that every provider can run.
AXES = {
    "size": SIZES + LONG_SIZES,
    "head_dim": [32, 59, 64, 80, 96, 111, 128, 160, 192, 224, 256],
    "kv_heads": [6, 2, 1],
    "dtype": [torch.float16, torch.bfloat16],
    "causal": [True, False],
    "window": [(-1, -1), (-1, -1), (3, 0), (5, 2), (-1, 1)],
    "alibi": [None, None, None, "heads", "rows"],
    "softcap": [0.0, 0.0, 0.0, 50.0],
    "scale": [None, None, 0.2],
    "deterministic": [False, True],
}
# flash-attn's second grid is causal, has each size both ways round, and has pages.
CAUSAL_SIZES = [(1, 239), (3, 799), (127, 512), (127, 513), *SIZES[1:6], (1023, 1024)]
CAUSAL_AXES = {
    "size": CAUSAL_SIZES + [size[::-1] for size in CAUSAL_SIZES],
    "page_size": [None, 256, 512],
    "head_dim": [40, *AXES["head_dim"]],
    "kv_heads": [6],
    "dtype": AXES["dtype"],
    "window": [(-1, -1), (4, 3)],
    "batch": [8],
}


def affordable(case, *, interpreted=False):
    """On a CPU, a case has two sequences unless some are empty, and the interpreter's are short."""
    if device() == "cuda":
        return case
    shrink = -(-max(case.size) // 150) if interpreted else 1
    size = tuple(-(-count // shrink) for count in case.size)
    return replace(case, size=size, batch=case.batch if case.empty else 2)


def grid(axes, **options):
    return [VarlenCase(**values) for values in spread(axes, **options)]


CORNERS = [
    VarlenCase(size=(203, 113), empty=True, window=(4, 3)),
    VarlenCase(size=(3, 799), page_size=256, kv_heads=1, dtype=torch.float16),
]
# What only jax_kv takes.
BEYOND = [
    VarlenCase(dtype=torch.float32, head_dim=59, empty=True, causal=False, alibi="rows", softcap=2.0),
    VarlenCase(page_size=16, empty=True, causal=False, window=(3, -1), alibi="heads"),
]
# The longest sequences get the smallest heads, which keeps the float64 reference quick.
COVER = [
    affordable(replace(case, size=size, head_dim=head_dim))
    for case, size, head_dim in zip(grid(AXES), AXES["size"], AXES["head_dim"][::-1], strict=True)
]
KERNEL = [affordable(case, interpreted=True) for case in CORNERS + grid(AXES, seed=1)]
FULL = grid(AXES, crossed=("size", "head_dim")) + grid(CAUSAL_AXES, crossed=("size", "page_size"))
XLA = CORNERS + BEYOND + COVER
XLA_FULL = [affordable(case) for case in FULL]
full_grid = pytest.mark.full_grid


@pytest.mark.parametrize(
    ("case", "implementation"),
    exhaustive_after(2, on_xla(XLA))
    + exhaustive_after(1, on_cpu_kernel([COVER[4], *CORNERS]))
    + repeated_after(0, on_gpu_kernel(KERNEL if device() == "cuda" else KERNEL[:1]))
    + on_xla(XLA_FULL, full_grid)
    + on_cpu_kernel(XLA_FULL, full_grid)
    + on_gpu_kernel([affordable(case, interpreted=True) for case in FULL], full_grid),
)
def test_varlen_function(judge, case, implementation):
    check_varlen(judge, case, implementation)


# A function may have no backward pass, so its forward pass is also checked alone.
@pytest.mark.function_grid(VARLEN, XLA, XLA_FULL)
def test_your_function(judge, function, case):
    check_varlen(judge, replace(case, forward_only=True), function)


@pytest.mark.function_grid(VARLEN, *([c for c in cases if not c.page_size] for cases in (XLA, XLA_FULL)))
def test_your_functions_gradients(judge, function, case):
    check_varlen(judge, case, function)


def test_the_covering_grid_holds_every_value_of_every_axis():
    for axis, values in AXES.items():
        assert {getattr(case, axis) for case in COVER} == set(values), axis


def test_bert_padding_is_flash_attns_with_a_tail(provider):
    package = "flash_attn" if provider.name == "flash-attn" else "torch_ref"
    theirs, ours = importlib.import_module(f"{package}.bert_padding"), jax_kv.bert_padding
    rng = Random(0)
    x, mask = rng.normal(4, 9, 2, 8, dtype=torch.bfloat16), rng.uniform(4, 9) < 0.6
    mask[0], mask[2] = True, False
    packed, indices, cu_seqlens, longest, *seqlens = theirs.unpad_input(x, mask)
    got = jax.jit(ours.unpad_input)(to_jax(x), to_jax(mask))

    assert torch.equal(to_torch(got[0])[: len(packed)], packed)
    assert got[1][: len(packed)].tolist() == indices.tolist()
    assert (got[2].tolist(), got[3]) == (cu_seqlens.tolist(), longest)
    assert all(got[4].tolist() == each.tolist() for each in seqlens)  # flash-attn gives them from 2.7 on.
    assert torch.equal(to_torch(ours.pad_input(*got[:2], 4, 9)), theirs.pad_input(packed, indices, 4, 9))
