"""`cu_seqlens` that make no sense or come in other types, and the edges of a packed step."""

import jax
import numpy as np
import pytest

from jax_kv import CacheOverflowError, attend
from tests.core.forms import SCORING, inputs_for, offsets
from tests.core.helpers import BF16, jitted, poisoned, stored
from tests.core.pair import Pair

# Each with the number of rows that are still served. There are 101 tokens.
BAD_OFFSETS = [
    ([0, 5, 3, 9, 9], 1),
    ([0, 1, 1, 80, 102], 3),
    ([0, 101, 102, 101, 101], 1),
    ([2, 5, 6, 7, 8], 0),
    ([0, 70, -(2**31), 2**31 - 1, 90], 1),
]


@pytest.mark.parametrize("bad", [bad for bad, _ in BAD_OFFSETS], ids=str)
def test_bad_offsets_are_an_error(bad):
    cache, token = poisoned(4), np.zeros((1, 101, 1, 32), BF16)
    for call in (
        lambda: attend(token, token, token, cache, cu_seqlens=np.array(bad, np.int32)),
        lambda: cache.append(token, token, cu_seqlens=bad),
        lambda: cache.positions(101, cu_seqlens=jax.numpy.array(bad)),
    ):
        with pytest.raises(ValueError, match="cu_seqlens must start at 0, never fall, and end at or before"):
            call()


@pytest.mark.parametrize(
    ("kind", "options"),
    [("paged", {**SCORING, "window": 23}), ("ring narrow fp8", {})],
    ids=["paged", "ring"],
)
def test_traced_bad_offsets_flag_their_rows_and_write_nothing(implementation, kind, options):
    rng = np.random.default_rng(0)
    for bad, served in BAD_OFFSETS:
        pair, bad = Pair(kind).fill(rng, [3, 70, 0, 16]), np.array(bad, np.int32)
        out = pair.attend(rng, 101, implementation, layer=None, cu_seqlens=bad, **options)
        assert np.isnan(out[0, :, 0, 0]).tolist() == [t >= bad[served] * (served > 0) for t in range(101)]
        assert pair.cache.overflowed.tolist() == [row >= served for row in range(4)]
        pair.check()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.int64])
def test_offsets_of_any_integer_type_neither_wrap_nor_are_cut(dtype):
    one, largest = np.ones((1, 4, 1, 32), BF16), np.iinfo(dtype).max
    assert poisoned().append(one, one, cu_seqlens=np.array([0, 1, 3], dtype)).lengths.tolist() == [1, 2]
    for bad in ([0, 3, 1], [0, 1, largest], [0, 1, largest // 2 + 3]):
        with pytest.raises(ValueError, match="cu_seqlens must start at 0"):
            poisoned().append(one, one, cu_seqlens=np.array(bad, dtype))


def test_packed_row_that_is_full_is_refused_alone():
    value = np.broadcast_to(np.arange(9, dtype=np.float32)[:, None, None], (1, 9, 1, 32)).astype(BF16)
    inputs = 0 * value, value, value, poisoned(capacity=5)
    with pytest.raises(CacheOverflowError, match="Row 0, at length 0, cannot take 6 more tokens"):
        attend(*inputs, cu_seqlens=[0, 6, 8])
    out, cache = jitted(*inputs, cu_seqlens=offsets([6, 2]))
    np.testing.assert_array_equal(np.asarray(out, float)[0, :, 0, 0], [np.nan] * 6 + [6, 6.5, 0])
    assert (stored(cache), cache.overflowed.tolist()) == ([[], [6, 7]], [True, False])


def test_fewer_packed_tokens_than_rows(quick_implementation):
    rng = np.random.default_rng(0)
    pair = Pair("paged").fill(rng, [16, 70, 0, 15])
    for counts in np.eye(4, dtype=int):
        pair.attend(rng, 1, quick_implementation, cu_seqlens=offsets(counts))
    pair.check()
    nothing = inputs_for(rng, pair.kind, 0, {"cu_seqlens": [0]})
    out, cache = attend(*nothing, pair.cache, cu_seqlens=[0] * 5, implementation=quick_implementation)
    assert (out.shape, cache.lengths.tolist()) == ((1, 0, 4, 32), [17, 71, 1, 16])
