"""How the bookkeeping of pages grows with the rows. Heads are tiny, so attention itself costs little."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jax_kv
from benchmarks.jax_side import donated_step
from benchmarks.race import Bound, Race, Wanted
from benchmarks.timing import Measure, medians
from jax_kv import KVCache

_TOKENS = 16  # In each row. They fill a page, so a decode step takes a new page for every row.


def _decode(cache: KVCache) -> tuple[jax.Array, KVCache]:
    ones = jnp.ones((cache.batch_size, 1, 1, 32), cache.dtype)
    return jax_kv.attend(ones, ones, ones, cache)


def _filled(rows: int, **kind: int) -> KVCache:
    empty = KVCache.create(batch_size=rows, capacity=256, num_kv_heads=1, head_dim=32, **kind)
    ones = np.ones((rows, _TOKENS, 1, 32), empty.dtype)
    return empty.append(ones, ones)


def _contestant(rows: int, operation: Callable[[KVCache], tuple[object, KVCache]], added: int) -> Measure:
    """`operation` adds `added` tokens to each row."""
    rewind = jax.jit(lambda cache: cache.rewind(added), donate_argnums=0)

    def undo(cache: KVCache) -> KVCache:
        np.testing.assert_array_equal(cache.lengths, _TOKENS + added)
        return rewind(cache)

    return donated_step(lambda _, cache: operation(cache), None, _filled(rows, page_size=_TOKENS), undo)[0]


def races(repeats: int, wanted: Wanted, rows: tuple[int, int] = (256, 4096)) -> Iterator[Race]:
    one_row = _filled(1)
    operations = {
        "Paged decode": (_decode, 1),
        f"Paged put of one row of {_TOKENS} tokens": (lambda cache: (None, cache.put([1], one_row)), 0),
    }
    few, many = names = [f"{count:,} rows" for count in rows]
    for title, operation in operations.items():
        if not wanted(title):
            continue
        contestants = {name: _contestant(count, *operation) for name, count in zip(names, rows, strict=True)}
        yield Race(title, medians(contestants, repeats), [Bound(many, few, at_most=25)])
