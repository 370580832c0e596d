"""`append`, `keep` and `positions`, with results that can be worked out by hand."""

import jax
import numpy as np
import pytest

import jax_kv
from jax_kv import CacheOverflowError, KVCache, attend
from tests import internals
from tests.core.helpers import (
    BF16,
    counted,
    layers_of,
    poisoned,
    step_layers,
    stored,
)
from tests.core.pair import keep
from tests.marks import exhaustive

# Token 0 is the root, 1 and 2 are its children, and 3 and 4 are the children of 2 and 1.
TREE = np.array([[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 0, 1, 0, 0], [1, 0, 1, 1, 0], [1, 1, 0, 0, 1]], bool)
OLD = [1, 2, 3, 4, 5]


def marks(*rows):
    return np.array([[mark == "1" for mark in row] for row in rows])


def forks(more=0):
    """Two rows that share tokens 0 to 19 and `more` after them, in a pool of four pages."""
    return counted(counted(poisoned(page_size=16, num_pages=4), [20, 0]), [more, 0], first=20).take([0, 0])


def test_positions_count_the_earlier_real_tokens_that_a_token_sees():
    cache = counted(poisoned(), [10, 3])
    everything, masks = np.ones((5, 5), bool), marks("11111", "01101")
    assert cache.positions(5, chunk_mask=np.array([TREE, everything])).tolist() == [
        [10, 11, 11, 12, 12],
        [3, 4, 5, 6, 7],
    ]
    assert cache.positions(masks, chunk_mask=np.array([~everything, TREE])).tolist() == [
        [10] * 5,
        [0, 3, 3, 0, 4],
    ]
    assert cache.positions(6, cu_seqlens=[0, 2, 5]).tolist() == [[10, 11, 3, 4, 5, 0]]


def test_a_draft_tree_is_verified_and_its_branch_committed():
    value = np.broadcast_to(np.array([3, 4, 8, 17, 12], BF16)[:, None, None], (2, 5, 1, 32))
    cache = counted(poisoned(), [1, 0])
    out, cache = attend(0 * value, value, value, cache, chunk_mask=np.array([TREE] * 2))
    assert out[0, [0, 3, 4], 0, 0].tolist() == [1.5, 7, 4.75]
    assert out[1, :3, 0, 0].tolist() == [3, 3.5, 5.5]
    assert stored(cache.keep(TREE[[3, 4]])) == [[0, 3, 8, 17], [3, 4, 12]]


def test_marks_before_the_first_token_are_ignored():
    assert stored(counted(poisoned(), [3, 0]).keep(marks("01011", "10101"))) == [[1, 2], []]


def test_no_tokens_and_no_marks_change_nothing():
    cache, nothing = counted(poisoned(), [2, 1]), np.zeros((2, 0, 1, 32), BF16)
    assert stored(cache.append(nothing, nothing).keep(np.zeros((2, 0), bool))) == [[0, 1], [0]]


def test_each_layer_keeps_of_its_own_last_tokens():
    cache = counted(counted(poisoned(num_layers=2), [6, 1], layer=0), [5, 3], layer=1)
    cache = cache.keep(marks("10101", "11110"))
    assert cache.read(0)[1][0, :5, 0, 0].tolist() == [0, 1, 3, 5, 0]
    assert stored(cache, 1) == [[0, 2, 4], [0, 1]]


def test_append_overflows_as_attend_does_and_a_frozen_row_keeps_everything():
    cache = counted(poisoned(), [3, 3])
    cache = counted(counted(cache, [40, 0]), [40, 0])
    with pytest.raises(CacheOverflowError, match="Row 0, at length 83, cannot take 18 more tokens"):
        counted(cache, [18, 1])
    cache = counted(cache, [18, 1], 9, jax.jit(KVCache.append)).keep(marks("00000", "00101"))
    assert (cache.lengths.tolist(), cache.overflowed.tolist()) == ([83, 2], [True, False])
    assert stored(cache)[1] == [1, 9]


def test_a_ring_counts_the_evicted_tokens_that_are_kept():
    cache = counted(poisoned(capacity=3, ring=True), [10, 10]).keep(marks("10011", "01000"))
    assert cache.lengths.tolist() == [8, 6]
    assert stored(cache) == [[8, 9, 0], [0, 0, 0]]
    assert stored(counted(cache, [1, 2], first=20)) == [[8, 9, 20], [20, 21, 0]]


def test_pages_are_copied_only_where_tokens_move():
    for mask, last, free in [
        (marks("11100", "11111"), [14, 15, 16, 17], 2),
        (marks("11011", "11111"), [15, 16, 18, 19], 1),
        (marks("00001", "11111"), [12, 13, 14, 19], 1),
        (marks("01111", "11111"), [16, 17, 18, 19], 0),
    ]:
        cache = forks().keep(mask)
        assert (stored(cache)[0][-4:], stored(cache)[1], cache.free_pages) == (last, list(range(20)), free)
        internals.assert_pool_is_sound(cache)


def test_row_that_finds_no_page_to_copy_to_loses_nothing():
    cache, mask = forks(more=30), marks("11011", "11110")
    with pytest.raises(CacheOverflowError, match="Row 0 cannot move the tokens"):
        cache.keep(mask)
    cache = keep(cache, mask)
    assert (stored(cache), cache.overflowed.tolist()) == ([list(range(50)), list(range(49))], [True, False])
    cache = cache.resume().reset(np.array([False, True])).keep(mask)
    assert stored(cache)[0][-3:] == [46, 48, 49]


def test_row_that_one_layer_refuses_takes_no_page_for_the_next():
    cache = poisoned(page_size=16, num_pages=4, num_layers=2)
    cache = counted(counted(cache, [35, 0], layer=0), [10, 0], layer=1).take([0, 0])
    cache = keep(cache, marks("01111", "11111"))
    assert (cache.overflowed.tolist(), cache.free_pages) == ([True, False], 1)


def held(cache):
    """The values that each row holds, which must be the same in every layer."""
    first, *others = ([np.round(row).tolist() for row in stored(cache, layer)] for layer in layers_of(cache))
    assert all(other == first for other in others)
    return first


def five_each(**kind):
    cache = poisoned(3, **kind)
    for layer in layers_of(cache):
        cache = counted(cache, [5, 5, 5], first=1, layer=layer)
    return cache


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"page_size": 16, "num_layers": 2},
        exhaustive({"ring": True, "capacity": 16, "quantize": "int8", "num_layers": 2}),
    ],
    ids=str,
)
def test_marks_line_up_with_a_padded_step(kind):
    real = marks("1111", "1100", "0000")
    cache = step_layers(five_each(**kind), 10, real)
    assert held(cache.keep(marks("1010", "1000", "0000"), real=real)) == [[*OLD, 10, 12], [*OLD, 10], OLD]

    real = marks("0101", "1010", "0110")
    cache = keep(
        step_layers(five_each(**kind), 10, real), marks("0011", "1101", "1111"), real=real.astype(int)
    )
    assert held(cache) == [[*OLD, 13], [*OLD, 10], [*OLD, 11, 12]]


def test_marks_that_reach_padding_need_real(implementation):
    cache = step_layers(five_each(), 10, marks("1111", "1100", "0000"), implementation=implementation)
    for given in (marks("1010", "1000", "0000"), marks("1010", "1100", "1110")):
        with pytest.raises(ValueError, match=r"Row 1 had padding.*real="):
            cache.keep(given)
        refused = keep(cache, given)
        assert refused.overflowed.tolist() == [False, True, True]
        assert held(refused) == [[*OLD, 10, 12], [*OLD, 10, 11], OLD]

    cache = step_layers(five_each(), 10, real := marks("1111", "0011", "0000"), implementation=implementation)
    assert held(cache.keep(marks("1010", "0001", "0000") | ~real)) == [[*OLD, 10, 12], [*OLD, 13], OLD]


def test_a_long_padded_step_and_an_idle_row_are_remembered_too(implementation):
    for width in (1, 40):
        real = np.arange(width) < np.array([[width], [width - 1], [width]])
        cache = step_layers(five_each(), 10, real, implementation=implementation)
        with pytest.raises(ValueError, match="Row 1 had padding"):
            cache.take([0, 1]).keep(np.arange(width) < np.array([[0], [width - 1]]))


def test_marks_that_leave_out_or_add_a_root_need_real_too():
    cache = step_layers(five_each(), 10, marks("1111", "1100", "0000"))
    for given in (marks("010", "000", "000"), marks("11010", "11000", "10000")):
        assert keep(cache, given).overflowed.tolist() == [False, True, True]


def test_a_padded_step_is_remembered_through_saving(tmp_path):
    jax_kv.save_cache(tmp_path / "cache", step_layers(five_each(), 10, marks("1111", "1100", "0000")))
    with pytest.raises(ValueError, match="Row 1 had padding"):
        jax_kv.load_cache(tmp_path / "cache", page_size=16).keep(marks("1010", "1000", "0000"))


def test_a_padded_step_is_forgotten_once_other_tokens_follow():
    one = np.ones((3, 1, 1, 32), BF16)
    cache = step_layers(five_each(), 10, marks("1111", "1100", "0000")).append(one, one)
    assert held(cache.keep(marks("0001", "0001", "0001"))) == [[*OLD, 10, 1], [1, 2, 3, 4, 1], [1, 2, 1]]


def test_real_is_checked_as_a_mask_is():
    cache, real = five_each(), np.array([[1, 1], [1, 2], [0, 1]])
    with pytest.raises(ValueError, match=r"real must be of shape \[3, 2\]"):
        cache.keep(real == 0, real=real[:, :1])
    with pytest.raises(ValueError, match="1 at real tokens and 0 at padding"):
        cache.keep(real == 0, real=real)
    cache = keep(cache, real == 0, real=real)
    assert (cache.lengths.tolist(), cache.overflowed.tolist()) == ([3, 5, 4], [False, True, False])
