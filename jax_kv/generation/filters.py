"""Top-k and top-p, without sorting the vocabulary. Of tokens that tie, the lower ids are kept.

They work on *gaps*: how far each logit lies below its row's best. Together they come down to one `Cut` for
each row. NaN is never dropped, so that the draw finds it.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jax_kv import compat
from jax_kv.generation.settings import MIN_FLOAT, Sampler

Table = Float[Array, "B tokens"]
Column = Float[Array, "B 1"]

# Only `top_k`'s values are used. To keep the order of ties, JAX 0.11 would sort the whole row on a GPU.
_ANY_ORDER = {} if compat.LACKS_UNSTABLE_TOP_K else {"is_stable": False}


class Cut(NamedTuple):
    """A row keeps its tokens with a smaller gap than `gap`, and the first `ties` of those with just that."""

    gap: Column
    ties: Column


def find_cut(sampler: Sampler, logits: Table) -> tuple[Table, Cut | None]:
    """The gaps, and where top-k and then top-p cut them. There is no cut if no row has a filter."""
    method = sampler.method
    if method.shortlist:
        shortlist, _ = lax.top_k(logits, min(method.shortlist, logits.shape[1]), **_ANY_ORDER)
        # Without the barrier XLA merges the slices below into `top_k`, and then sorts the whole row on a CPU.
        shortlist = lax.optimization_barrier(shortlist)
        best = shortlist[:, :1]
        return best - logits, _cut_shortlist(sampler, best - shortlist)
    gaps = logits.max(axis=1, keepdims=True) - logits
    cut = _search_top_k(sampler, gaps) if method.searches_top_k else None
    return gaps, _search_top_p(sampler, gaps, cut) if method.searches_top_p else cut


def weigh_groups(sampler: Sampler, gaps: Float[Array, "B groups n"], cut: Cut | None) -> tuple[Table, Table]:
    """The weight that the cut leaves to each run of `n` tokens, and how many of the ties it keeps there."""
    weights = _weigh(sampler, gaps)
    if cut is None:
        return weights.sum(axis=2), jnp.zeros_like(gaps[:, :, 0])
    gap = cut.gap[:, :, None]
    better = jnp.where(gaps >= gap, 0, weights).sum(axis=2)
    tied = (gaps == gap).sum(axis=2, dtype=jnp.float32)
    kept = jnp.clip(cut.ties - (jnp.cumsum(tied, axis=1) - tied), 0, tied)
    return better + kept * _weigh(sampler, cut.gap), kept


def _weigh(sampler: Sampler, gaps: Float[Array, "B ..."]) -> Float[Array, "B ..."]:
    """Each token's probability over that of the best token. In a greedy row it is 0 or 1."""
    temperature = jnp.expand_dims(sampler.temperature, range(1, gaps.ndim))
    # XLA may multiply by the reciprocal, which must be neither 0 nor infinite.
    weights = jnp.exp(-gaps / jnp.clip(temperature, MIN_FLOAT, 1 / MIN_FLOAT))
    return jnp.where((temperature == 0) & (gaps > 0), 0, weights)


def _cut_shortlist(sampler: Sampler, gaps: Table) -> Cut:
    """Applies both filters to the gaps of the best few tokens, which are in order."""
    within_k = jnp.arange(gaps.shape[1], dtype=jnp.int32)[None] < sampler.top_k[:, None]
    weights = jnp.where(within_k, _weigh(sampler, gaps), 0)
    sums = jnp.cumsum(weights, axis=1)
    top_p = sampler.top_p[:, None]
    before = jnp.pad(sums[:, :-1], ((0, 0), (1, 0)))
    kept = within_k & ((before < top_p * sums[:, -1:]) | (top_p == 1))

    def merge(left: Cut, right: Cut) -> Cut:
        gap = jnp.maximum(left.gap, right.gap)
        return Cut(gap, jnp.where(left.gap == gap, left.ties, 0) + jnp.where(right.gap == gap, right.ties, 0))

    # One reduction finds the largest gap that is kept, and counts the tokens that are kept with it.
    singles = Cut(jnp.where(kept, gaps, 0), kept.astype(jnp.float32))
    gap, ties = lax.reduce(singles, Cut(jnp.float32(0), jnp.float32(0)), merge, (1,))
    return Cut(gap[:, None], ties[:, None])


def _search_top_k(sampler: Sampler, gaps: Table) -> Cut:
    top_k = jnp.asarray(sampler.top_k, jnp.float32)[:, None]
    gap, better = _search(gaps, jnp.ones_like(gaps), top_k)
    return Cut(gap, top_k - better)


def _search_top_p(sampler: Sampler, gaps: Table, top_k_cut: Cut | None) -> Cut:
    top_p = sampler.top_p[:, None]
    total = weigh_groups(sampler, gaps[:, None], top_k_cut)[0] * top_p
    gap, better = _search(gaps, _weigh(sampler, gaps), total)
    ties = jnp.ceil((total - better) / _weigh(sampler, gap))
    # Rounding must not bring back a token that top-k dropped.
    last_gap, last_ties = top_k_cut or (np.inf, 0)
    cuts = (top_p < 1) & ((gap < last_gap) | ((gap == last_gap) & (ties < last_ties)))
    return Cut(jnp.where(cuts, gap, last_gap), jnp.where(cuts, ties, last_ties))


def _search(gaps: Table, weights: Table, total: Column) -> tuple[Column, Column]:
    """The largest gap such that the tokens with smaller gaps weigh less than `total`, and what they weigh."""
    # A CPU pays for each comparison, and nothing for a loop. An accelerator pays for each pass and each loop.
    return lax.platform_dependent(
        gaps,
        weights,
        total,
        cpu=functools.partial(_search_by_digits, passes=31, unroll=False),
        default=functools.partial(_search_by_digits, passes=7, unroll=True),
    )


def _search_by_digits(
    gaps: Table, weights: Table, total: Column, *, passes: int, unroll: bool
) -> tuple[Column, Column]:
    """Floats that are not negative order as their bits do, so each pass settles a digit of 31 bits."""
    radix = math.ceil(2 ** (31 / passes))
    infinity = np.float32(np.inf).view(np.uint32)

    def to_gap(bits: Array) -> Array:
        return lax.bitcast_convert_type(jnp.minimum(bits, infinity), jnp.float32)

    def settle_digit(found: tuple[Array, Array], unit: Array) -> tuple[tuple[Array, Array], None]:
        cut, before_cut = found
        candidates = [cut + digit * unit for digit in range(1, radix)]
        sums = _sum_rows([jnp.where(gaps < to_gap(each), weights, 0) for each in candidates])
        for candidate, before in zip(candidates, sums, strict=True):
            cut = jnp.where(before < total, candidate, cut)
            before_cut = jnp.where(before < total, before, before_cut)
        return (cut, before_cut), None

    units = jnp.array([radix**place for place in reversed(range(passes))], np.uint32)
    zeros = jnp.zeros_like(total + gaps[:, :1])  # Under `shard_map`, this varies as the results do.
    (cut, before_cut), _ = lax.scan(settle_digit, (zeros.astype(jnp.uint32), zeros), units, unroll=unroll)
    return to_gap(cut), before_cut


def _sum_rows(tables: list[Table]) -> list[Column]:
    """Sums the rows of several tables in one reduction, so that what they are made from is read once."""

    def add(left: list[Array], right: list[Array]) -> list[Array]:
        return [a + b for a, b in zip(left, right, strict=True)]

    return [each[:, None] for each in lax.reduce(tables, [np.float32(0)] * len(tables), add, (1,))]
