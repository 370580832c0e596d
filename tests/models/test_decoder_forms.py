"""The decoder's call in two halves, on embeddings, and with each form of attention."""

import pickle

import jax
import numpy as np
import pytest
from flax import nnx

from jax_kv import CacheOverflowError, load_model
from tests.checkpoints import write_checkpoint
from tests.models.helpers import (
    TOKENS,
    Wrapper,
    assert_close,
    step,
)

CONTEXT = 32
# Token 1 is a side branch, which the others do not see.
TREE = np.array([[[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]] * 2, bool)
PACKED, OFFSETS = np.r_[TOKENS[0, 8:9], TOKENS[1, 8:12], -1][None], np.array([0, 1, 5])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    options = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    folder = tmp_path_factory.mktemp("model")
    return load_model(
        write_checkpoint(folder, max_position_embeddings=CONTEXT, model_type="mistral", **options)
    )


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A model with no window."""
    return load_model(write_checkpoint(tmp_path_factory.mktemp("plain"), max_position_embeddings=CONTEXT))


def wrap_an_attention(model):
    """The first layer then takes the checked call, and the second the public options."""
    model = nnx.clone(model)
    model.layers[1].attention = Wrapper(model.layers[1].attention)
    return model


@pytest.fixture(scope="module")
def expected(model):
    return np.asarray(step(model, TOKENS, None)[0])


@pytest.fixture(scope="module")
def begun(model):
    return step(model, TOKENS[:, :8], model.init_cache(2, 16))[1]


def test_the_halves_make_the_call(model, expected):
    states, cache = model.hidden(model.embed(TOKENS), None)
    assert (states.shape, cache) == ((2, 12, 32), None)
    assert_close(model.unembed(states), expected)
    assert_close(model.unembed(np.asarray(states)[1, 3:6]), expected[1, 3:6])


def test_padded_embeddings_may_hold_anything(model, expected, begun):
    embeddings, mask = np.array(model.embed(TOKENS))[:, 8:], np.array([[1, 1, 0, 0], [1, 1, 1, 1]], bool)
    embeddings[~mask] = np.nan
    logits, cache = step(model, embeddings, begun, mask=mask)
    assert_close(np.asarray(logits)[mask], expected[:, 8:][mask])
    assert np.isfinite(logits).all()
    assert cache.lengths.tolist() == [10, 12]


def test_a_traced_mask_with_other_values_gives_nan_in_its_row(model, begun):
    mask = np.array([[1, 1, 2, 2], [1, 1, 1, 0]])
    for cache in (None, begun):
        logits, _ = step(model, TOKENS[:, 8:], cache, mask=mask)
        assert np.isnan(logits).all(2).tolist() == [[True] * 4, [False] * 4]


def test_packed_rows(model, expected, begun):
    logits, cache = step(model, PACKED, begun, cu_seqlens=OFFSETS)
    assert_close(logits[0, :5], np.r_[expected[0, 8:9], expected[1, 8:12]])
    assert cache.lengths.tolist() == [9, 12]


def test_last_only_of_packed_rows(model, expected, begun):
    last = jax.jit(lambda model, offsets: model(PACKED, begun, cu_seqlens=offsets, last_only=True)[0])
    assert_close(last(model, OFFSETS), expected[[0, 1], [8, 11], None])
    with_an_empty_row = last(model, np.array([0, 1, 1]))
    assert_close(with_an_empty_row[0, 0], expected[0, 8])
    assert np.isfinite(with_an_empty_row).all()


def test_input_pos_of_packed_rows(model, expected, begun):
    tokens, positions = np.r_[TOKENS[0, 3], TOKENS[1, 8:], 0][None], np.array([3, 8, 9, 10, 11, 99])
    logits, cache = step(model, tokens, begun, cu_seqlens=OFFSETS, input_pos=positions)
    assert_close(logits[0, :5], np.r_[expected[0, 3:4], expected[1, 8:]])
    assert cache.lengths.tolist() == [4, 12]
    with pytest.raises(CacheOverflowError, match=r"Row 1 has length 8 and got \[ 8  9 11 12\]"):
        model(tokens, begun, cu_seqlens=OFFSETS, input_pos=[3, 8, 9, 11, 12, 0])


def test_a_packed_row_that_one_layer_of_a_ring_refuses_is_refused_by_all(model):
    cache = step(model, TOKENS, model.init_cache(2, 9, ring=True))[1].rewind(np.array([2, 0], np.int32))
    logits, after = step(model, PACKED, cache, cu_seqlens=OFFSETS)
    assert np.isnan(logits[0, :5, 0]).tolist() == [True, False, False, False, False]
    assert after.resume().lengths.tolist() == [10, 16]
    np.testing.assert_array_equal(after.read(0)[0][0], cache.read(0)[0][0])


def test_a_tree_with_its_positions(model, expected, begun):
    logits, _ = step(model, TOKENS[:, [7, 0, 8, 9]], begun, chunk_mask=TREE, input_pos=np.array([7, 8, 8, 9]))
    assert_close(logits[:, [0, 2, 3]], expected[:, 7:10])


def test_segments_may_together_exceed_the_context(model, expected):
    tokens, ids = np.tile(TOKENS.ravel(), 2)[None], np.repeat([[5, 2, 7, 1]], 12, axis=1)
    logits, _ = step(model, tokens, None, segment_ids=ids)
    assert_close(logits.reshape(4, 12, -1), np.tile(expected, (2, 1, 1)))

    too_long = np.where(ids == 1, 1, 0)
    logits, _ = step(model, tokens, None, segment_ids=too_long)
    assert np.flatnonzero(np.isnan(logits[0, :, 0])).tolist() == [32, 33, 34, 35]
    with pytest.raises(ValueError, match="got 36 tokens, but the model's context is 32"):
        model(tokens, None, segment_ids=too_long)


def test_a_band_is_a_window(plain, tmp_path):
    distance = np.subtract.outer(range(12), range(12))
    band = np.stack([(distance >= 0) & (distance < 5)] * 2)
    windowed = load_model(write_checkpoint(tmp_path, model_type="mistral", sliding_window=5))
    assert_close(plain(TOKENS, None, chunk_mask=band)[0], windowed(TOKENS, None)[0])


def test_a_bidirectional_prefix(plain):
    logits, _ = plain(TOKENS, plain.init_cache(2, 12), causal=False, batch_invariant=True)
    assert_close(logits, plain(TOKENS, None, chunk_mask=np.ones((2, 12, 12), bool))[0])
    assert not np.allclose(logits[:, 0], plain(TOKENS, None)[0][:, 0], atol=0.1)


def test_a_changed_model_takes_every_form_with_no_cache(plain):
    arrays = {"mask": TOKENS > 20, "segment_ids": TOKENS % 2}
    band = np.stack([abs(np.subtract.outer(range(12), range(12))) < 3] * 2)

    @jax.jit
    def forms(model):
        return (
            model(TOKENS, None, **arrays, causal=False, last_only=True)[0],
            model(TOKENS, None, chunk_mask=band)[0],
        )

    jax.tree.map(assert_close, forms(wrap_an_attention(plain)), forms(plain))


def test_a_changed_model_takes_packed_rows(model, expected, begun):
    last = jax.jit(lambda model, offsets: model(PACKED, begun, cu_seqlens=offsets, last_only=True))
    logits, cache = last(wrap_an_attention(model), OFFSETS)
    assert_close(logits, expected[[0, 1], [8, 11], None])
    assert cache.lengths.tolist() == [9, 12]


def test_a_layer_may_be_replaced_by_one_that_stores_nothing(model):
    """The other layers must then take their positions from their own lengths, not from the last layer's."""

    class Skip(nnx.Module):
        def __call__(self, x, cache, **options):
            return x, cache

    model = nnx.clone(model)
    model.layers[1] = Skip()
    _, cache = step(model, TOKENS[:, :6], model.init_cache(2, 12))
    assert_close(step(model, TOKENS[:, 6:], cache)[0], step(model, TOKENS, None)[0][:, 6:])


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda m, c: m(TOKENS, None, causal=False), ValueError, "causal=False.*window"),
        (lambda m, c: m(TOKENS, c, segment_ids=TOKENS), ValueError, "needs cache=None"),
        (lambda m, c: m(PACKED, None, cu_seqlens=OFFSETS), ValueError, "use segment_ids"),
        (lambda m, c: m(PACKED, c, cu_seqlens=[0, 1, 6]), ValueError, r"tokens\[0, 5\] is -1"),
        (lambda m, c: m(PACKED, c, cu_seqlens=[0, 5, 1]), ValueError, "never fall"),
        (lambda m, c: m(np.ones((2, 3, 31), np.float32), c), ValueError, r"\[B, T, 32\]"),
        (lambda m, c: m(np.ones((2, 3, 32), np.int32), c), TypeError, "must be float"),
        (lambda m, c: m.embed(np.ones((2, 3, 32), np.float32)), TypeError, "tokens must be int"),
        (lambda m, c: m.embed([[96]]), ValueError, "ids are 0 to 95"),
        (lambda m, c: m.hidden(TOKENS, c, window=3), TypeError, "unexpected keyword argument 'window'"),
        (lambda m, c: m.unembed(np.ones((2, 3, 96), np.float32)), ValueError, "hidden must be"),
    ],
)
def test_misuse_is_refused(model, begun, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(model, begun)


def test_evicting_from_the_middle_is_refused_and_loses_nothing(model, begun):
    marks = np.tile(np.arange(8) != 3, (2, 1))
    later = step(model, TOKENS[:, 8:9], begun)[1]
    for cache in (begun, later, begun.reset().put([1, 0], begun), pickle.loads(pickle.dumps(later))):
        with pytest.raises(ValueError, match=r"Row 0 holds keys that a layer has rotated.*positions="):
            cache.keep(marks)
    refused = jax.jit(type(begun).keep)(begun, marks)
    assert refused.overflowed.all()
    np.testing.assert_array_equal(refused.resume().read(0), begun.read(0))
    assert begun.keep(np.tile(np.arange(8) < 5, (2, 1))).lengths.tolist() == [5, 5]


def test_a_tree_may_lose_its_own_tokens_and_no_earlier_ones(model, begun):
    _, cache = step(model, TOKENS[:, 8:], begun, chunk_mask=TREE, input_pos=np.array([8, 9, 9, 10]))
    assert cache.keep(np.array([[1, 0, 1, 1]] * 2, bool)).lengths.tolist() == [11, 11]
    with pytest.raises(ValueError, match="rotated"):
        cache.keep(np.array([[0, 1, 0, 1, 1]] * 2, bool))
