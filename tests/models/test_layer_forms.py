"""Each form of a layer's call, against the dense formula at positions written out.

NNX stands for linen too, whose layer has the same methods.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_kv
from tests import dense
from tests.models.helpers import (
    assert_close,
    make_shaken_layer,
)

OPTIONS = {
    "num_kv_heads": 2,
    "head_dim": 8,
    "value_dim": 6,
    "out_features": 10,
    "rope": jax_kv.RoPE(),
    "qk_norm": True,
}
PAST, X = np.random.default_rng(0).normal(size=(2, 3, 5, 16)).astype(np.float32)
PAST_MASK = np.array([[1, 1, 1, 1, 1], [0, 1, 0, 0, 0], [1, 0, 1, 1, 0]], bool)
MASK = np.array([[1, 1, 1, 1, 1], [0, 1, 1, 0, 1], [0, 0, 0, 1, 0]], bool)
TREE = np.array([[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 0, 1, 0, 0], [1, 1, 0, 1, 0], [1, 0, 1, 0, 1]], bool)
TREES, DEPTHS = np.stack([TREE] * 3), np.array([0, 1, 1, 2, 2])
SEGMENTS = np.array([[4, 4, 9, 9, 9], [1, 2, 1, 2, 2], [0, 0, 0, 0, 0]])


def poisoned(x, mask):
    return np.where(mask[..., None], x, np.nan)


_call = jax.jit(jax_kv.nnx.CachedAttention.__call__, static_argnames=("causal", "append", "batch_invariant"))
append = jax.jit(jax_kv.nnx.CachedAttention.append)


def call(*arguments, **options):
    """The output is on the host, where indexing it compiles nothing."""
    y, cache = _call(*arguments, **options)
    return np.asarray(y), cache


@pytest.fixture(scope="module")
def layer():
    return make_shaken_layer(**OPTIONS)


@pytest.fixture(scope="module")
def begun(layer):
    return append(layer, poisoned(PAST, PAST_MASK), layer.init_cache(3, 16), mask=PAST_MASK)


@pytest.fixture(scope="module")
def p(layer):
    return dense.parameters(layer)


def after_past(p, row, x, sees=None, depths=None):
    """The outputs for `x` after that row's past. By default `x` is a causal sequence."""
    past = PAST[row, PAST_MASK[row]]
    before, everything = len(past), dense.causal(len(past) + len(x))
    positions = np.arange(len(everything))
    if sees is not None:
        everything[before:, before:] = sees
    if depths is not None:
        positions[before:] = before + depths
    return dense.layer(p, np.concatenate([past, x]), everything, positions)[before:]


def test_a_call_goes_on_from_what_was_appended(layer, begun, p):
    y, cache = call(layer, poisoned(X, MASK), begun, mask=MASK)
    assert y.shape == (3, 5, 10)
    assert cache.lengths.tolist() == [10, 4, 4]
    for row, real in enumerate(MASK):
        assert_close(y[row, real], after_past(p, row, X[row, real]))


def test_append_and_then_reading_equals_one_call(layer, begun):
    x = poisoned(X, MASK)
    expected, expected_cache = call(layer, x, begun, mask=MASK)
    y, cache = call(layer, x, append(layer, x, begun, mask=MASK), mask=MASK, append=False)
    assert_close(y, expected)
    assert cache.lengths.tolist() == expected_cache.lengths.tolist()
    jax.tree.map(assert_close, cache.read(), expected_cache.read())


def test_a_stacked_layer_stands_at_its_own_length(layer, p):
    @jax.jit
    def run(layer, cache, index):
        cache = layer.append(X, layer.append(PAST, cache, mask=PAST_MASK, layer=index), layer=index)
        return layer(X, cache, layer=index, append=False)

    y, cache = run(layer, layer.init_cache(3, 16, num_layers=2, page_size=16), 0)
    assert cache.positions(1, layer=1).tolist() == [[0]] * 3
    assert_close(y, [after_past(p, row, X[row]) for row in range(3)])


def test_a_tree_is_rotated_by_depth(layer, begun, p):
    y, cache = call(layer, X, begun, chunk_mask=TREES)
    assert_close(y, [after_past(p, row, X[row], TREE, DEPTHS) for row in range(3)])
    assert_close(call(layer, X, cache, chunk_mask=TREES, append=False)[0], y)


def test_positions_replace_the_caches_count(layer, begun, p):
    positions = np.array([[7, 0, 90, 3, 3], [4, 3, 2, 1, 0], [0, 2, 4, 6, 8]])
    for given in (positions, positions[0]):
        y, _ = call(layer, X, None, positions=given)
        rows = zip(X, np.broadcast_to(given, (3, 5)), strict=True)
        assert_close(y, [dense.layer(p, x, dense.causal(5), own) for x, own in rows])
    y, cache = call(layer, X, begun, positions=PAST_MASK.sum(1)[:, None] + positions)
    assert_close(y, [after_past(p, row, X[row], depths=positions[row]) for row in range(3)])
    assert cache.lengths.tolist() == [10, 6, 8]


def test_append_stores_a_tree_at_its_positions(layer, begun, p):
    cache = append(layer, X, begun, positions=begun.positions(5, chunk_mask=TREES))
    y, _ = call(layer, X, cache, chunk_mask=TREES, append=False)
    assert_close(y, [after_past(p, row, X[row], TREE, DEPTHS) for row in range(3)])


def test_cross_attention_rotates_its_queries_to_their_positions(layer, begun, p):
    """Two of the rows have more queries than keys."""
    y, _ = call(layer, X, begun, positions=np.arange(5), append=False, causal=False)
    for row, real in enumerate(PAST_MASK):
        stored = dense.key_and_value(p, PAST[row, real], range(real.sum()))
        assert_close(y[row], dense.layer(p, X[row], True, range(5), stored))


def test_positions_need_a_rope():
    with pytest.raises(ValueError, match=r"positions .* rope=None"):
        make_shaken_layer()(X, None, positions=np.arange(5))


def test_a_traced_mask_with_other_values_gives_nan_in_its_row(layer, begun):
    mask = MASK * np.array([[1], [2], [1]])
    for cache, appends in ((None, True), (begun, True), (begun, False)):
        y, _ = call(layer, X, cache, mask=mask, append=appends)
        assert np.isnan(y).any(2).tolist() == (mask == 2).tolist()
    assert append(layer, X, begun, mask=mask).overflowed.tolist() == [False, True, False]


def test_a_mask_that_is_no_tree_leaves_its_tokens_in_order(layer, begun, p):
    band = abs(np.subtract.outer(range(5), range(5))) < 3
    blocks = np.equal.outer(*[[0, 0, 1, 1, 1]] * 2)
    masks, depths = np.stack([band, TREE, blocks]), np.array([range(5), DEPTHS, [0, 1, 0, 1, 2]])
    positions = begun.positions(5, chunk_mask=masks)
    np.testing.assert_array_equal(positions, PAST_MASK.sum(1)[:, None] + depths)
    y, _ = call(layer, X, begun, chunk_mask=masks)
    assert_close(y, [after_past(p, row, X[row], masks[row], depths[row]) for row in range(3)])
    y, _ = call(layer, X, None, chunk_mask=masks)
    assert_close(y, [dense.layer(p, *each) for each in zip(X, masks, depths, strict=True)])


def test_segments_each_start_at_position_0(layer, p):
    y, _ = call(layer, X, None, segment_ids=SEGMENTS)
    for row, ids in enumerate(SEGMENTS):
        for own in np.unique(ids)[:, None] == ids:
            assert_close(y[row, own], dense.layer(p, X[row, own], dense.causal(own.sum()), range(own.sum())))


def test_packed_rows_go_on_from_their_own_lengths(layer, begun, p):
    x = np.concatenate([X[0, :2], X[2], np.full((2, 16), np.nan, np.float32)])[None]
    offsets = np.array([0, 2, 2, 7])
    y, cache = call(layer, x, begun, cu_seqlens=offsets)
    assert_close(y[0, :7], np.concatenate([after_past(p, 0, X[0, :2]), after_past(p, 2, X[2])]))
    assert np.isfinite(y).all()
    assert cache.lengths.tolist() == [7, 1, 8]
    assert_close(call(layer, x, cache, cu_seqlens=offsets, append=False)[0], y)


def test_alibi_and_sinks(layer, p):
    slopes, sinks = np.float32([1, 0.5, 0.25, 0.125]), np.float32([-1, 0, 1, 2])
    y, _ = call(layer, X, layer.init_cache(3, 16), alibi_slopes=slopes, sinks=sinks)
    options = {
        "bias": -slopes[:, None, None] * np.subtract.outer(range(5), range(5)),
        "sinks": sinks[:, None, None],
    }
    assert_close(y, [dense.layer(p, x, dense.causal(5), range(5), **options) for x in X])


def test_batch_invariant_reaches_attend(layer, begun):
    with pytest.raises(TypeError, match="batch_invariant must be True or False"):
        call(layer, X, begun, batch_invariant="yes")


def test_reading_computes_no_key_and_no_value(layer):
    layer = nnx.clone(layer)
    layer.key = layer.value = layer.key_norm = pytest.fail
    jax.eval_shape(lambda cache: layer(X, cache, append=False), layer.init_cache(3, 16))


def test_the_packed_tail_is_zeroed_before_the_projections(layer):
    layer, seen = nnx.clone(layer), []

    def query(x):
        seen.append(x)
        raise StopIteration

    layer.query = query
    with pytest.raises(StopIteration):
        layer(np.full((1, 4, 16), np.nan, np.float32), layer.init_cache(3, 16), cu_seqlens=[0, 1, 1, 2])
    assert np.isnan(np.asarray(seen[0])[0]).any(1).tolist() == [True, True, False, False]


def test_nan_padding_changes_no_gradient(layer):
    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1, 2))
    def gradients(layer, x, sinks):
        y, _ = layer(x, None, mask=MASK, segment_ids=SEGMENTS, causal=False, sinks=sinks)
        return jnp.square(y).sum()

    got, expected = (gradients(layer, x, np.zeros(4, np.float32)) for x in (poisoned(X, MASK), X))
    jax.tree.map(assert_close, got, expected)
    assert all(np.asarray(leaf).any() for leaf in jax.tree.leaves(got))


@pytest.mark.parametrize(
    ("cache_options", "options", "error", "message"),
    [
        (None, {"append": False}, ValueError, "append=False reads .* but cache is None"),
        ({}, {"positions": np.arange(4)}, ValueError, r"positions must be of shape \[3, 5\] or"),
        ({}, {"positions": np.ones(5)}, TypeError, "positions must be int"),
        ({}, {"append": 0}, TypeError, "append must be True or False"),
        (None, {"cu_seqlens": [0, 5]}, ValueError, "cu_seqlens .* use segment_ids"),
        ({}, {"cu_seqlens": [0, 1, 2, 3]}, ValueError, r"packed as \[1, N"),
        ({}, {"segment_ids": SEGMENTS}, ValueError, "segment_ids .* needs cache=None"),
        ({}, {"causal": False, "chunk_mask": TREES}, ValueError, "causal=False .* chunk_mask"),
        ({"value_dim": 8}, {"append": False}, ValueError, r"value_dim \(8\) must be the layer's \(6\)"),
        ({"values_in_keys": True}, {}, ValueError, "values_in_keys .* projects its own values"),
    ],
)
def test_what_cannot_combine_is_refused_by_name(layer, cache_options, options, error, message):
    def misuse():
        shape = {"batch_size": 3, "capacity": 16, "num_kv_heads": 2, "head_dim": 8, "value_dim": 6}
        cache = None if cache_options is None else jax_kv.KVCache.create(**shape | cache_options)
        return layer(X, cache, **options)

    with pytest.raises(error, match=message):
        jax.eval_shape(misuse)


def test_a_layer_with_a_window_is_always_causal():
    with pytest.raises(ValueError, match=r"causal=False .* window"):
        jax.eval_shape(lambda: make_shaken_layer(window=2)(X, None, causal=False))


def test_append_needs_a_cache(layer):
    with pytest.raises(ValueError, match=r"append stores .* but cache is None"):
        append(layer, X, None)


def test_init_cache_refuses_what_contradicts_the_layer(layer, begun):
    with pytest.raises(ValueError, match=r"value_dim \(8\) must be the layer's \(6\)"):
        layer.init_cache(3, 16, value_dim=8)
    with pytest.raises(ValueError, match="values_in_keys"):
        layer.init_cache(3, 16, values_in_keys=True)
    assert repr(layer.init_cache(3, 16, value_dim=6, values_in_keys=False)) == repr(begun)


def test_only_a_caller_who_gives_the_positions_may_evict_from_the_middle(layer, begun):
    marks = np.tile(np.arange(5) != 1, (3, 1))
    with pytest.raises(ValueError, match="rotated"):
        append(layer, X, begun).keep(marks)
    cache = append(layer, X, begun, positions=begun.positions(5))
    assert cache.keep(marks).lengths.tolist() == [9, 5, 7]


def test_rotating_the_queries_of_cross_attention_needs_their_positions(layer):
    with pytest.raises(ValueError, match=r"RoPE cannot place them: pass positions="):
        layer(X, layer.init_cache(3, 16), append=False, causal=False)
