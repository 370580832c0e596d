"""A cache beside its oracle."""

import jax
import numpy as np

from jax_kv import KVCache
from tests import internals
from tests.core.forms import KINDS, ROWS, assert_results, inputs_for
from tests.core.helpers import jitted, layer_lengths, layers_of, poisoned
from tests.core.oracle import ListStack

append = jax.jit(KVCache.append)
keep = jax.jit(KVCache.keep)
positions = jax.jit(KVCache.positions)
packed_positions = jax.jit(KVCache.positions, static_argnums=1)
OPERATIONS = {name: jax.jit(getattr(KVCache, name)) for name in ("rewind", "reset", "resume", "take", "put")}


class Pair:
    """A cache of one of the `KINDS` and its oracle, which take the same calls under `jit` and must agree."""

    def __init__(self, kind, rows=ROWS, **changes):
        self.kind = KINDS[kind] | changes
        self.cache = poisoned(rows, **self.kind)
        self.oracle = ListStack(rows, **self.kind)
        self.layers = layers_of(self.cache)

    def attend(self, rng, width, implementation, reads=False, batch_invariant=False, **options):
        """Returns the oracle's output."""
        inputs, options = inputs_for(rng, self.kind, width, options, reads), options | {"return_lse": True}
        out, self.cache, lse = jitted(
            *inputs, self.cache, implementation=implementation, batch_invariant=batch_invariant, **options
        )
        expected = self.oracle.attend(*inputs, **options)
        assert out.dtype == inputs[0].dtype
        assert_results((out, lse), expected)
        return expected[0]

    def store(self, rng, width, **options):
        _, key, value = inputs_for(rng, self.kind, width, options)
        self.append(key, value, **options)

    def append(self, key, value, **options):
        self.cache = append(self.cache, key, value, **options)
        self.oracle.append(key, value, **options)

    def fill(self, rng, counts):
        """Appends up to 70 tokens to each row, in all layers."""
        for layer in self.layers:
            self.store(rng, 70, mask=np.arange(70) < np.array(counts)[:, None], layer=layer)
        return self

    def keep(self, mask):
        self.cache = keep(self.cache, mask, real=np.ones_like(mask))
        self.oracle.keep(mask)

    def check_positions(self, width, mask=None, chunk_mask=None, cu_seqlens=None, **_):
        layer = self.layers[-1]
        if cu_seqlens is None:
            got = positions(self.cache, mask, chunk_mask=chunk_mask, layer=layer)
        else:
            got = packed_positions(self.cache, width, cu_seqlens=cu_seqlens, layer=layer)
        shape = ROWS if cu_seqlens is None else 1, width
        expected = self.oracle.layers[-1].positions(shape, mask, chunk_mask=chunk_mask, cu_seqlens=cu_seqlens)
        assert (got.dtype, got.tolist()) == (np.int32, expected.tolist())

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
