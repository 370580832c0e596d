"""A loaded model's call: kinds of cache, padding, `input_pos`, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_kv import CacheOverflowError, KVCache, RoPE, generate, load_model
from tests.checkpoints import write_checkpoint
from tests.internals import set_ring_length
from tests.models.helpers import (
    TOKENS,
    Wrapper,
    assert_close,
    step,
)

CONTEXT = 32


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(dtype=jnp.float32, **changes):
        folder = write_checkpoint(
            tmp_path_factory.mktemp("model"), max_position_embeddings=CONTEXT, **changes
        )
        return load_model(folder, dtype=dtype)

    return load


@pytest.fixture(scope="module")
def model(load):
    return load()


@pytest.fixture(scope="module")
def expected(model):
    return uncached(model)


@pytest.fixture
def begun(model):
    """A cache that holds the first 8 of `TOKENS`."""
    return in_chunks(model, model.init_cache(2, 12), TOKENS[:, :8])[1]


def uncached(model):
    logits, cache = model(TOKENS, None)
    assert cache is None
    return np.asarray(logits)


def in_chunks(model, cache, tokens=TOKENS):
    chunks = []
    for start in range(0, tokens.shape[1], 4):
        logits, cache = model(tokens[:, start : start + 4], cache)
        chunks.append(logits)
    return np.concatenate(chunks, 1), cache


@pytest.mark.parametrize(
    ("options", "atol"),
    [({}, 2e-5), ({"page_size": 16}, 2e-5), ({"quantize": "int8"}, 0.1)],
)
def test_every_kind_of_cache_gives_the_uncached_logits(model, expected, options, atol):
    logits, cache = in_chunks(model, model.init_cache(2, 12, **options))
    assert_close(logits, expected, atol)
    assert logits.dtype == np.float32
    assert cache.lengths.tolist() == [12, 12]


def windowed(load, *kinds, window):
    return load(model_type="mistral", sliding_window=window, layer_types=[f"{k}_attention" for k in kinds])


@pytest.mark.parametrize(
    ("kinds", "window", "equivalent"),
    [(("sliding", "full"), 9, 5), (("sliding", "sliding"), 3, 3)],
)
def test_a_ring_narrows_only_the_windows_that_exceed_it(load, kinds, window, equivalent):
    model = windowed(load, *kinds, window=window)
    logits, _ = in_chunks(model, model.init_cache(2, 5, ring=True))
    assert_close(logits, uncached(windowed(load, "sliding", "sliding", window=equivalent)))


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_ring_narrows_the_windows_of_a_changed_model(load, wrapped):
    model = windowed(load, "sliding", "full", window=9)
    model.layers = nnx.List([Wrapper(model.layers[0]) if wrapped else model.layers[0]])
    narrow = windowed(load, "sliding", "sliding", window=5)
    narrow.layers = nnx.List([narrow.layers[0]])
    assert_close(step(model, TOKENS, model.init_cache(2, 5, ring=True))[0], step(narrow, TOKENS, None)[0])
    assert (model.layers[0].inner if wrapped else model.layers[0]).attention.window == 9


def test_a_windowed_model_on_a_ring_is_the_same_far_out(load):
    model = windowed(load, "sliding", "sliding", window=3)
    logits, _ = in_chunks(model, set_ring_length(model.init_cache(2, 5, ring=True), 2**30 - 2**10))
    # From the fifth token on, two layers with windows of 3 reach only these tokens.
    assert_close(logits[:, 4:], uncached(model)[:, 4:])


def test_a_row_that_one_layer_refuses_is_refused_by_all(load):
    """After a rewind, the narrow window still has its keys in the ring and the wide one does not."""
    model = windowed(load, "sliding", "full", window=2)
    _, cache = in_chunks(model, model.init_cache(2, 5, ring=True), TOKENS[:, :8])
    cache = cache.rewind(np.array([2, 0], np.int32))
    with pytest.raises(CacheOverflowError):
        model(TOKENS[:, 8:], cache)
    logits, after = step(model, TOKENS[:, 8:], cache)
    assert np.isnan(logits[0]).all()
    assert np.isfinite(logits[1]).all()
    assert (after.overflowed.tolist(), after.lengths.tolist()) == ([True, False], [6, 12])
    for layer in range(2):
        np.testing.assert_array_equal(np.array(after.read(layer))[:, 0], np.array(cache.read(layer))[:, 0])


def test_a_ring_goes_on_past_the_context(model):
    logits, cache = in_chunks(model, model.init_cache(2, 5, ring=True), np.tile(TOKENS, 4))
    assert cache.lengths.tolist() == [48, 48]
    assert_close(logits[:, 36:], logits[:, 12:24], 1e-4)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("row", [[0, 0, 0, 1, 1], [1, 1, 0, 0, 0], [0, 1, 0, 1, 0]])
def test_padding_anywhere_and_of_any_id(model, expected, cached, row):
    mask = np.array([row, [1] * 5], bool)
    tokens = np.full((2, 5), -100, np.int32)
    tokens[mask] = [*TOKENS[0, :2], *TOKENS[1, :5]]
    logits, cache = model(tokens, model.init_cache(2, 12) if cached else None, mask=mask)
    assert_close(np.asarray(logits)[mask], np.concatenate([expected[0, :2], expected[1, :5]]))
    assert np.isfinite(logits).all()
    assert not cached or cache.positions(1).tolist() == [[2], [5]]


def test_last_only_picks_each_rows_last_real_token(model, expected, begun):
    mask = np.array([[1, 1, 0, 0], [0, 0, 0, 0]])
    logits, cache = model(TOKENS[:, 8:], begun, mask=mask, last_only=True)
    assert logits.shape == (2, 1, 96)
    assert_close(logits[0, 0], expected[0, 9])
    assert np.isfinite(logits).all()
    assert cache.lengths.tolist() == [10, 8]


def test_an_overflow_raises_or_under_jit_spoils_only_its_row(model, expected, begun):
    _, cache = model(TOKENS[:, 8:], begun)
    cache = cache.rewind(np.array([3, 4], np.int32))
    with pytest.raises(CacheOverflowError):
        model(TOKENS[:, 8:], cache)
    logits, cache = step(model, TOKENS[:, 8:], cache)
    assert np.isnan(logits[0]).all()
    assert_close(logits[1], expected[1, 8:])
    assert (cache.overflowed.tolist(), cache.lengths.tolist()) == ([True, False], [9, 12])


@pytest.mark.parametrize(
    "positions", [np.arange(8, 12), np.arange(3, 7), np.array([[0], [6]]) + np.arange(4)]
)
def test_input_pos_goes_on_or_rewinds(model, expected, begun, positions):
    at = (np.arange(2)[:, None], np.broadcast_to(positions, (2, 4)))
    logits, cache = model(TOKENS[at], begun, input_pos=positions)
    assert_close(logits, expected[at])
    np.testing.assert_array_equal(cache.lengths, at[1][:, -1] + 1)


def test_input_pos_counts_at_real_tokens_only(model, expected, begun):
    mask, positions = np.array([[0, 1, 0, 1], [0, 0, 0, 0]]), np.array([[30, 2, -7, 3], [0, 0, 0, 0]])
    logits, cache = model(TOKENS[:, [0, 2, 0, 3]], begun, mask=mask, input_pos=positions)
    assert_close(logits[0, 1::2], expected[0, 2:4])
    assert cache.lengths.tolist() == [4, 8]


@pytest.mark.parametrize("wrong", [[2, 3, 5, 6], [9, 10, 11, 12], [-1, 0, 1, 2], [3, 3, 3, 3]])
def test_a_gap_in_input_pos_is_refused_and_nothing_is_rewound(model, expected, begun, wrong):
    positions = np.array([wrong, [2, 3, 4, 5]])
    with pytest.raises(ValueError, match="input_pos"):
        model(TOKENS[:, 2:6], begun, input_pos=positions)
    logits, cache = step(model, TOKENS[:, 2:6], begun, input_pos=positions)
    assert np.isnan(logits[0]).all()
    assert_close(logits[1], expected[1, 2:6])
    assert (cache.overflowed.tolist(), cache.lengths.tolist()) == ([True, False], [8, 6])


@pytest.mark.parametrize(
    ("kind", "starts", "lengths"),
    [
        ({"capacity": 20}, [17, 4], [18, 8]),
        ({"capacity": 8, "ring": True}, [12, 18], [18, 22]),
        # Row 0 needs a page of its own but none is free. Its two stay held, so row 1 cannot write in place.
        ({"capacity": 32, "page_size": 16, "num_pages": 2}, [3, 18], [18, 18]),
    ],
    ids=["full", "evicted", "no page"],
)
def test_input_pos_rewinds_nothing_in_a_row_that_is_then_refused(model, kind, starts, lengths):
    @jax.jit
    def fill(cache):
        stored = np.ones((1, 18, 2, 8), np.float32)
        return cache.append(stored, stored, layer=0).append(stored, stored, layer=1)

    cache = fill(model.init_cache(1, **kind)).take([0, 0])
    _, cache = step(model, TOKENS[:, :4], cache, input_pos=np.c_[starts] + np.arange(4))
    assert cache.lengths.tolist() == lengths
    assert cache.overflowed.tolist() == [length == 18 for length in lengths]


def test_a_linear_scaling_takes_a_prompt_past_the_stated_context(load):
    model = load(num_hidden_layers=1, rope_scaling={"type": "linear", "factor": 2})
    tokens = np.tile(TOKENS, 4)
    logits, cache = model(tokens, model.init_cache(2, 64))
    assert cache.lengths.tolist() == [48, 48]
    assert np.isfinite(logits).all()
    assert_close(logits, model(tokens, None)[0])
    with pytest.raises(ValueError, match="context is 64"):
        model.init_cache(1, 65)


def test_a_ring_takes_more_than_its_capacity_with_input_pos(model):
    ring = model.init_cache(2, 5, ring=True)
    assert_close(model(TOKENS, ring, input_pos=np.arange(12))[0], in_chunks(model, ring)[0])


def foreign_cache(**changes):
    shape = {"batch_size": 2, "capacity": 12, "num_kv_heads": 2, "head_dim": 8, "num_layers": 2}
    return KVCache.create(**shape | changes, dtype=jnp.float32)


LONG = np.zeros((2, CONTEXT + 1), np.int32)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda m: m.init_cache(2, 33), ValueError, "capacity is 33, but the model's context is 32"),
        (lambda m: m.init_cache(2, 8, num_layers=3), ValueError, "num_layers is the model's own"),
        (lambda m: m(LONG, None), ValueError, "33 tokens, but the model's context is 32"),
        (lambda m: m(LONG, foreign_cache(ring=True), input_pos=np.arange(33)), ValueError, "context is 32"),
        (lambda m: m(TOKENS, m.init_cache(2, 8), input_pos=np.arange(12)), ValueError, "capacity is 8"),
        (lambda m: m(TOKENS, None, input_pos=np.arange(12)), ValueError, "input_pos needs a cache"),
        (lambda m: m(TOKENS, foreign_cache(capacity=33)), ValueError, "capacity is 33"),
        (lambda m: m(TOKENS, foreign_cache(num_layers=3)), ValueError, "the model has 2 layers"),
        (lambda m: m(TOKENS, foreign_cache(batch_size=3)), ValueError, "2 rows, but the cache has 3"),
        (lambda m: m(TOKENS, foreign_cache(num_kv_heads=1)), ValueError, "key"),
        (lambda m: m(TOKENS, foreign_cache(value_dim=4)), ValueError, "the cache's value_dim"),
        (lambda m: m(TOKENS, foreign_cache(values_in_keys=True)), ValueError, "values_in_keys"),
        (lambda m: m(TOKENS, [foreign_cache()]), TypeError, "cache must come from init_cache"),
        (lambda m: m(TOKENS[0], None), ValueError, r"tokens must be of shape \[B, T\]"),
        (lambda m: m(TOKENS[:, :0], None), ValueError, "at least one"),
        (lambda m: m([[1, 2], [3]], None), ValueError, "different lengths"),
        (lambda m: m(TOKENS / 2, None), TypeError, "tokens must be int"),
        (lambda m: m([[1, 96]], None), ValueError, r"tokens\[0, 1\] is 96, but this model's ids are 0 to 95"),
        (lambda m: m(jnp.array([[-1]]), None), ValueError, "is -1"),
        (lambda m: m([[2**32 + 1]], None), ValueError, "is 4294967297"),
        (lambda m: m(TOKENS, None, mask=np.ones((2, 3), bool)), ValueError, "mask"),
    ],
)
def test_misuse_is_refused(model, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(model)


@pytest.mark.parametrize("wrong", [-1, 96])
def test_under_jit_an_id_outside_the_vocabulary_gives_nan(model, expected, begun, wrong):
    tokens = TOKENS[:, 8:].copy()
    tokens[0, 3] = wrong
    logits, _ = step(model, tokens, begun)
    assert np.isnan(logits[0, 3]).all()
    assert_close(logits[1], expected[1, 8:])


def test_other_weights_reuse_the_program(model, load):
    traces = []

    @jax.jit
    def run(model):
        traces.append(None)
        return model(TOKENS, None)[0]

    assert not np.allclose(run(model), run(load(seed=1)), atol=0.1)
    assert len(traces) == 1


def test_a_donated_step_copies_neither_weights_nor_cache(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "vocab_size": 1024, "head_dim": 16}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 2, "max_position_embeddings": 32768}
    with jax.default_device(jax.devices("cpu")[0]):
        model = load_model(write_checkpoint(tmp_path, tie_word_embeddings=True, **sizes))
        cache = model.init_cache(2, 32768)
        donating = jax.jit(lambda model, cache, tokens: model(tokens, cache), donate_argnums=1)
        memory = donating.lower(model, cache, TOKENS[:, :1]).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= cache.nbytes
    assert memory.temp_size_in_bytes < 1024 * 1024 * 4 < cache.nbytes


def test_bfloat16_in_strict_and_x64_modes(load, expected):
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"):
        model = load(jnp.bfloat16)
        logits, _ = model(TOKENS.astype(np.int64), model.init_cache(2, 12), last_only=True)
    assert logits.dtype == jnp.float32
    assert_close(logits, expected[:, -1:], 0.1)


def test_a_setting_assigned_to_a_layer_takes_effect(load, expected):
    changed = load()
    for block in changed.layers:
        block.attention.rope = RoPE(theta=10.0)
    logits, _ = step(changed, TOKENS, None)
    assert_close(logits, uncached(load(rope_theta=10.0)))
    assert not np.allclose(logits, expected, atol=0.01)


def test_a_head_wider_than_the_embedding_cannot_decode(model):
    changed = nnx.clone(model)
    changed.embedding.embedding.set_value(changed.embedding.embedding[:3])
    with pytest.raises(ValueError, match="head gives 96 logits, but its embedding has 3 rows"):
        generate(changed, [[1]], max_new_tokens=4)
    assert jax.eval_shape(lambda: changed([[1]], None)[0]).shape == (1, 1, 96)
