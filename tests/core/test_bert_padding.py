"""`unpad_input` and `pad_input`."""

import jax
import numpy as np
import pytest

from jax_kv import flash_attn_varlen_func
from jax_kv.bert_padding import pad_input, unpad_input
from tests.core.helpers import BF16

MASK = np.array([[0, 1, 1], [0, 0, 0], [1, 0, 1]])
PADDED = np.where(MASK[..., None], np.arange(1.0, 19.0).reshape(3, 3, 2), np.nan).astype(np.float32)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_unpad_input(wrap):
    with jax.enable_x64():
        packed, indices, cu_seqlens, max_seqlen, seqlens = wrap(unpad_input)(PADDED, MASK)
    assert packed.tolist() == [[3, 4], [5, 6], [13, 14], [17, 18]] + [[0, 0]] * 5
    assert indices.tolist() == [1, 2, 6, 8] + [9] * 5
    assert (cu_seqlens.tolist(), int(max_seqlen), seqlens.tolist()) == ([0, 2, 2, 4], 3, [2, 0, 2])
    assert indices.dtype == cu_seqlens.dtype == seqlens.dtype == np.int32


@pytest.mark.parametrize("x", [PADDED.astype(BF16), MASK.astype(np.int8) + 7, np.ones((3, 3, 1, 2), bool)])
@pytest.mark.parametrize("mask", [MASK, MASK < 0, MASK < 2], ids=["some", "none", "all"])
def test_pad_input_undoes_it_and_gives_zeros_at_padding(x, mask):
    packed, indices, *_ = unpad_input(x, mask)
    expected, count = x.copy(), mask.sum()
    expected[mask == 0] = 0
    for entries in (packed.at[count:].set(x.flat[0]), packed[:count]):
        padded = pad_input(entries, indices[: len(entries)], 3, 3)
        assert padded.dtype == x.dtype
        np.testing.assert_array_equal(padded.astype(np.float32), expected.astype(np.float32))


def test_a_traced_mask_with_other_values_gives_nan_in_its_row():
    x, mask = np.ones((3, 5), np.float32), np.array([[1, 1, 0, 0, 0], [1, 1, 2, 2, 0], [0, 0, 0, 0, 1]])
    packed, _, cu_seqlens, _, _ = jax.jit(unpad_input)(x, mask)
    np.testing.assert_array_equal(packed, [1, 1, *[np.nan] * 4, 1, *[0] * 8])
    assert cu_seqlens.tolist() == [0, 2, 6, 7]

    @jax.jit
    def from_ids(ids, mask):
        ids, _, cu_seqlens, longest, _ = unpad_input(ids, mask)
        q = ids.astype(np.float32).reshape(-1, 1, 1)
        return flash_attn_varlen_func(q, q, q, cu_seqlens, cu_seqlens, longest, longest).ravel()

    np.testing.assert_array_equal(from_ids(x.astype(np.int32), mask)[:6], [1, 1, *[np.nan] * 4])


def test_padding_passes_gradients_to_real_tokens_only():
    def loss(x, mask):
        packed, indices, _, longest, _ = unpad_input(x, mask)
        return (pad_input(packed * packed, indices, len(x), longest) * PADDED).sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(PADDED, MASK), np.nan_to_num(2 * PADDED**2))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (unpad_input, (PADDED[0, 0], MASK), r"x must be of shape \[B, T, ...\]"),
        (unpad_input, (PADDED, MASK[:2]), r"mask must be of shape \[3, 3\]"),
        (unpad_input, (PADDED, 2 * MASK), "mask must hold 1 at real tokens"),
        (pad_input, (np.ones(9), np.arange(9), 2, 3), r"N at most batch \* seqlen = 6"),
        (pad_input, (np.ones(2), [0, 1, 2], 2, 3), r"indices must be of shape \[2\]"),
        (pad_input, (np.ones(2), [0, 7], 2, 3), "indices must be below 7"),
        (pad_input, (np.ones(2), [0, -1], 2, 3), "indices must be at least 0"),
    ],
)
def test_bad_arguments_of_bert_padding(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
