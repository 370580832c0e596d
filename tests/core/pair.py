"""A cache beside its oracle, and the orders in which a test may step their layers."""

import jax
import numpy as np

from jax_kv import KVCache
from tests import internals
from tests.core.helpers import assert_close, jitted, layer_lengths, poisoned, spoil_padding, tokens
from tests.core.oracle import ListStack

HEADS, KV_HEADS, DIM = 2, 1, 32
OPERATIONS = {name: jax.jit(getattr(KVCache, name)) for name in ("rewind", "reset", "resume", "take", "put")}


class Pair:
    """A cache and its oracle, which take the same calls under `jit` and must agree."""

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
        lengths = np.array([[len(row.keys) for row in layer.rows] for layer in self.oracle.layers])
        assert layer_lengths(cache) == lengths.tolist()
        # Where the last layer alone is empty, another may stand in for it.
        known = (lengths[-1] > 0) | ~lengths.any(0)
        assert np.asarray(cache.lengths)[known].tolist() == lengths[-1, known].tolist()
        assert cache.overflowed.tolist() == [row.frozen for row in last.rows]
        assert cache.free_pages == last.free_pages
        for layer, oracle in zip(self.layers, self.oracle.layers, strict=True):
            got = [np.asarray(part, np.float64) for part in cache.read(layer)]
            for part, expected in zip(got, oracle.read(got[0].shape), strict=True):
                np.testing.assert_array_equal(part, expected)
        if last.page_size:
            internals.assert_pool_is_sound(cache)


def in_step(rng, layers):
    return [layers]


# Each gives the layers of one append, in groups. The layers of a group get the same mask.
OUT_OF_STEP = {
    "alone": lambda rng, layers: [[int(rng.choice(layers))]],
    "layer-major": lambda rng, layers: [[layer] for layer in layers for _ in range(2)],
    "reversed": lambda rng, layers: [layers[::-1]],
}
