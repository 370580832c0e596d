"""Checks an emulated step under `vmap`, which enlarges each grid.

usage: python -m tests.kernel.mapped CARD
"""

import functools
import sys

import jax
import numpy as np

import jax_kv
from tests import ptxsim
from tests.core.helpers import assert_close, poisoned, tokens


def steps(implementation, query, keys, masks, cache):
    """Two steps under two `vmap`s: one over the keys alone, and one over the masks alone."""

    def twice(key, mask, cache):
        attend = functools.partial(jax_kv.attend, query, mask=mask, implementation=implementation)
        out, cache = attend(-key, key, attend(key, key, cache)[1])
        return out, cache.read(), cache.overflowed, cache.free_pages

    return jax.vmap(jax.vmap(twice, (0, None, None)), (None, 0, None))(keys, masks, cache)


def main(card):
    rng = np.random.default_rng(0)
    query, keys = tokens(rng, 2, 9, 2, 1, 32)[0], tokens(rng, 4, 9, 1, 1, 32)[1].reshape(2, 2, 9, 1, 32)
    masks = np.arange(9) < np.array([[9, 9], [3, 9], [0, 5]])[..., None]
    arguments = query, keys, masks, poisoned(page_size=16, num_pages=3)
    with jax.enable_x64():
        out, *rest = ptxsim.emulate(functools.partial(steps, "pallas"), card, multiprocessors=1)(*arguments)
    expected, *expected_rest = jax.jit(functools.partial(steps, "xla"))(*arguments)
    assert_close(out, np.asarray(expected, np.float64))
    jax.tree.map(np.testing.assert_array_equal, rest, expected_rest)
    assert rest[1].sum() == 2  # The pool is too small for the first mask alone.


if __name__ == "__main__":
    main(*sys.argv[1:])
