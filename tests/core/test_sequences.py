"""Seeded random sequences of every operation, on every kind of cache, beside a cache of Python lists."""

import collections

import numpy as np
import pytest

from tests.core.pair import OPERATIONS, OUT_OF_STEP, Pair, in_step
from tests.marks import exhaustive, only

BATCH = 4
LAYOUTS = {
    "plain": {"capacity": 90},
    "ring": {"capacity": 40, "ring": True},
    "paged": {"capacity": 90, "page_size": 16, "num_pages": 9},
}


def run(layout, quantize, num_layers, appends, implementation, widths, order=in_step):
    rng = np.random.default_rng(len(layout) + appends)
    pair = Pair(BATCH, **LAYOUTS[layout], quantize=quantize, num_layers=num_layers)
    # Rows come from the next layout, so that each is put into another. Unquantised, they are converted too.
    source = list(LAYOUTS)[(list(LAYOUTS).index(layout) + 1 + (quantize == "fp8")) % 3]
    other = Pair(
        BATCH, **LAYOUTS[source], quantize=quantize if quantize == "fp8" else None, num_layers=num_layers
    )
    seen = collections.Counter()
    while seen["append"] < appends:
        name = rng.choice(["append", *OPERATIONS], p=[0.45, 0.12, 0.08, 0.15, 0.12, 0.08])
        if name == "append":
            for layers in order(rng, pair.layers):
                pair.append(rng, rng.choice(widths), implementation, quantize, layers)
        elif name == "rewind":
            pair.apply(name, rng.choice([0, 1, 3, 20, 100], BATCH))
        elif name == "take":
            pair.apply(name, rng.integers(0, BATCH, BATCH))
        elif name == "put":
            other.apply("reset", rng.random(BATCH) < 0.6)
            for layers in order(rng, other.layers):
                other.append(rng, 70, "xla", quantize, layers)
            pair.apply(name, rng.permutation(BATCH), other)
        else:
            pair.apply(name, rng.random(BATCH) < (0.4 if name == "reset" else 0.9))
        pair.check()
        seen.update([name, *(["overflow"] if pair.cache.overflowed.any() else [])])
    return seen


@pytest.mark.parametrize(
    ("quantize", "num_layers", "layout"),
    [
        *[(None, None, "plain"), exhaustive(None, None, "ring"), exhaustive(None, None, "paged")],
        *[exhaustive("int8", 2, "plain"), exhaustive("int8", 2, "ring"), ("int8", 2, "paged")],
        *[exhaustive("fp8", None, "plain"), ("fp8", None, "ring"), exhaustive("fp8", None, "paged")],
    ],
)
def test_every_kind(quick_implementation, layout, quantize, num_layers):
    seen = run(layout, quantize, num_layers, 90, quick_implementation, widths=[1, 70])
    assert set(seen) == {"append", "overflow", *OPERATIONS}


@pytest.mark.parametrize("layout", only(["paged"], LAYOUTS))
@pytest.mark.parametrize("order", OUT_OF_STEP)
def test_layers_out_of_step(layout, order):
    seen = run(layout, "int8", 2, 90, "xla", widths=[1, 70], order=OUT_OF_STEP[order])
    assert set(seen) == {"append", "overflow", *OPERATIONS}


@pytest.mark.parametrize(
    ("layout", "quantize", "num_layers", "width"),
    [
        ("paged", "int8", 2, 1),
        exhaustive("plain", "fp8", None, 70),
        exhaustive("ring", "int8", 2, 70),
        exhaustive("paged", None, None, 70),
        exhaustive("plain", None, 2, 16),
        exhaustive("ring", "fp8", None, 9),
        exhaustive("paged", None, 2, 16),
    ],
)
@pytest.mark.parametrize("implementation", [pytest.param("kernel", marks=pytest.mark.kernel)], indirect=True)
def test_the_gpu_kernels_step_every_kind(implementation, layout, quantize, num_layers, width):
    order = OUT_OF_STEP["alone"] if width == 16 else in_step
    seen = run(layout, quantize, num_layers, 40, implementation, widths=[width], order=order)
    assert seen.keys() >= OPERATIONS.keys()
