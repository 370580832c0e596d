"""How the bookkeeping of pages grows with the rows. The heads are tiny, so that it is most of the cost."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jax_kv
from benchmarks.timing import Measure, Race, Target, Wanted, medians, seconds_of
from jax_kv import KVCache

_TOKENS = 16  # In each row. They fill a page, so a decode step takes a new page for every row.


def _attend(cache: KVCache, tokens: int) -> tuple[jax.Array, KVCache]:
    ones = jnp.ones((cache.batch_size, tokens, 1, 32), cache.dtype)
    return jax_kv.attend(ones, ones, ones, cache)


def _filled(rows: int, **kind: int) -> KVCache:
    empty = KVCache.create(batch_size=rows, capacity=256, num_kv_heads=1, head_dim=32, **kind)
    return _attend(empty, _TOKENS)[1]


def _contestant(rows: int, operation: Callable[[KVCache], tuple[object, KVCache]], added: int) -> Measure:
    program, caches = jax.jit(operation, donate_argnums=0), [_filled(rows, page_size=_TOKENS)]

    def measure() -> float:
        seconds = seconds_of(lambda: caches.append(jax.block_until_ready(program(caches.pop()))[1]))
        np.testing.assert_array_equal(caches[0].lengths, _TOKENS + added)
        caches.append(jax.block_until_ready(rewind(caches.pop())))
        return seconds

    rewind = jax.jit(lambda cache: cache.rewind(added), donate_argnums=0)
    measure()
    return measure


def scaling(repeats: int, rows: tuple[int, int] = (256, 4096), wanted: Wanted = bool) -> Iterator[Race]:
    one_row = _filled(1)
    operations = {
        "Paged decode": (lambda cache: _attend(cache, 1), 1),
        f"Paged put of one row of {_TOKENS} tokens": (lambda cache: (None, cache.put([1], one_row)), 0),
    }
    few, many = names = [f"{count:,} rows" for count in rows]
    for title, operation in operations.items():
        if not wanted(title):
            continue
        contestants = {name: _contestant(count, *operation) for name, count in zip(names, rows, strict=True)}
        yield Race(title, medians(contestants, repeats), [Target(many, few, most=25)])
