"""Seeded random sequences of every operation, on every kind of cache, beside a cache of Python lists."""

import collections

import jax
import numpy as np
import pytest

from jax_kv import KVCache
from tests.core.helpers import assert_close, jitted, poisoned, spoil_padding, tokens
from tests.core.oracle import ListStack
from tests.marks import exhaustive, only

BATCH, HEADS, KV_HEADS, DIM = 4, 2, 1, 32
LAYOUTS = {
    "plain": {"capacity": 90},
    "ring": {"capacity": 40, "ring": True},
    "paged": {"capacity": 90, "page_size": 16, "num_pages": 9},
}
OPERATIONS = {name: jax.jit(getattr(KVCache, name)) for name in ("rewind", "reset", "resume", "take", "put")}


class Pair:
    """A cache and its oracle."""

    def __init__(self, batch, **kind):
        self.kind, self.batch = kind, batch
        self.layers = list(range(kind["num_layers"])) if kind.get("num_layers") else [None]
        self.cache = poisoned(batch, **{"num_kv_heads": KV_HEADS, "head_dim": DIM, **kind})
        self.oracle = ListStack(batch, **kind)

    def append(self, rng, width, implementation, quantize, layers=None):
        mask = rng.random((self.batch, width)) < rng.choice([0, 0.2, 0.5, 1, 1], (self.batch, 1))
        window = int(rng.choice([5, 30, 40]) if self.kind.get("ring") else rng.choice([30, 1000]))
        for layer in layers or self.layers:
            inputs = spoil_padding(
                tokens(rng, self.batch, width, HEADS, KV_HEADS, DIM, quantize=quantize), mask
            )
            options = {"mask": mask, "window": window, "layer": layer}
            out, self.cache = jitted(*inputs, self.cache, implementation=implementation, **options)
            assert_close(out, self.oracle.attend(*inputs, **options))

    def apply(self, name, argument, other=None):
        self.cache = OPERATIONS[name](self.cache, argument, *([other.cache] if other else []))
        getattr(self.oracle, name)(argument, *([other.oracle] if other else []))

    def check(self):
        cache, last = self.cache, self.oracle.layers[-1]
        assert cache.lengths.tolist() == [len(row.keys) for row in last.rows]
        assert cache.overflowed.tolist() == [row.frozen for row in last.rows]
        assert cache.free_pages == last.free_pages
        for layer, oracle in zip(self.layers, self.oracle.layers, strict=True):
            got = [np.asarray(part, np.float64) for part in cache.read(layer)]
            for part, expected in zip(got, oracle.read(got[0].shape), strict=True):
                np.testing.assert_array_equal(part, expected)
        if last.page_size:
            assert_pool_is_sound(cache)


def assert_pool_is_sound(cache):
    """Rows hold pages for their longest layer, the counts match the table, and every other page is free."""
    lengths, _, _, (table, references, free, free_count) = jax.device_get(cache._state.metadata)
    starts = np.arange(table.shape[1]) * cache._spec.page_size
    np.testing.assert_array_equal(table >= 0, starts < lengths.max(0)[:, None])
    np.testing.assert_array_equal(references, np.bincount(table[table >= 0], minlength=len(free)))
    assert sorted(free[:free_count]) == np.flatnonzero(references == 0).tolist()


def in_step(rng, layers):
    return [layers]


# Each gives the layers of one append, in groups. The layers of a group get the same mask.
OUT_OF_STEP = {
    "alone": lambda rng, layers: [[int(rng.choice(layers))]],
    "layer-major": lambda rng, layers: [[layer] for layer in layers for _ in range(2)],
    "reversed": lambda rng, layers: [layers[::-1]],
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
