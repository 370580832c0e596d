"""Under `batch_invariant`, a row's bits owe nothing to the other rows."""

import numpy as np
import pytest

from tests.core.forms import (
    KINDS,
    ROWS,
    assert_results,
    assert_same_bits,
    inputs_for,
    offsets,
    random_chunk,
)
from tests.core.helpers import jitted, poisoned
from tests.core.oracle import ListCache
from tests.core.pair import append
from tests.marks import exhaustive

ROW, PAST = 2, 700  # Long enough that the kernels split a row, if they are free to.
# What the other rows hold before the call. In the second case their tokens are NaN.
OTHERS = [(0, 0, 0), (700, 650, 700), (1, 333, 17)]


@pytest.mark.parametrize(
    ("form", "kind", "width"),
    [
        ("causal", "paged", 1),
        exhaustive("causal", "plain mla", 9),
        exhaustive("chunk_mask", "paged", 70),
        exhaustive("packed", "ring", 101),
    ],
)
def test_a_rows_bits_do_not_depend_on_the_others(implementation, form, kind, width):
    size = {"capacity": 600} if "ring" in kind else {"capacity": 810, "num_pages": None}
    options, rng = {**KINDS[kind], **size}, np.random.default_rng(0)
    past = inputs_for(rng, options, PAST, {})[1:]
    own = random_chunk(rng, form.replace("packed", ""), width, (1,))
    new = inputs_for(rng, options, width, own)

    def among(lengths, count, other_counts):
        """The row's results, when it has `count` new tokens."""
        spoilt, others = lengths == OTHERS[1], (np.arange(ROWS) != ROW)[:, None, None, None]

        def replaced(x):
            return (
                x
                if x is None
                else np.where(others, np.nan if spoilt else rng.permutation(x), x).astype(x.dtype)
            )

        mask = np.arange(PAST) < np.insert(lengths, ROW, PAST - 9)[:, None]
        cache = append(poisoned(ROWS, **options), *map(replaced, past), mask=mask)
        inputs, counts = list(map(replaced, new)), np.insert(other_counts, ROW, count)
        chunk, where = {**own, "mask": np.arange(width) < counts[:, None]}, np.s_[ROW, :count]
        if form == "packed":
            order = np.argsort(~chunk["mask"].ravel(), kind="stable")[:width]
            inputs = [x if x is None else x.reshape(-1, *x.shape[2:])[None, order] for x in inputs]
            chunk, where = {"cu_seqlens": offsets(counts)}, (0, slice(*offsets(counts)[ROW : ROW + 2]))
        out, cache, lse = jitted(
            *inputs, cache, **chunk, return_lse=True, batch_invariant=True, implementation=implementation
        )
        return [np.asarray(x)[where] for x in (out, lse)], [np.asarray(x)[ROW] for x in cache.read()]

    for count in (1, 5, 70) if form == "packed" else (width,):
        room = width - count if form == "packed" else width
        other_counts = [(0, 0, 0), (room - 1, 1, 0), (room // 3, room // 7, 1)]
        first, *rest = (among(*each) for each in zip(OTHERS, [count] * 3, other_counts, strict=True))
        for results in rest:
            assert_same_bits(results, first)
        oracle, alone = ListCache(1, **options), np.s_[ROW : ROW + 1]
        oracle.append(*(x if x is None else x[alone, : PAST - 9] for x in past))
        rule = {"chunk_mask": own["chunk_mask"][alone]} if "chunk_mask" in own else {}
        expected = oracle.attend(
            *(x if x is None else x[alone, :count] for x in new), return_lse=True, **rule
        )
        assert_results(first[0], [each[0] for each in expected])
