"""Whatever takes plain arrays, on explicit mesh axes and under JAX's strict modes and debugging tools."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.experimental import checkify

import jax_kv
from jax_kv.bert_padding import pad_input, unpad_input
from tests.marks import only

normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
QUERY, KEY, CACHE, X = normal((4, 2, 4, 8)), normal((4, 2, 2, 8)), normal((4, 16, 2, 8)), normal((4, 2, 8))
PER_HEAD, TABLE = normal(4), normal((16, 4))
MASK, IDS = np.array([[1, 1], [0, 1], [0, 0], [1, 0]], bool), np.int32([[1, 1], [2, 3], [4, 4], [5, 6]])
PER_ROW, OFFSETS = np.int32([3, 0, 2, 1]), np.int32([0, 3, 5, 8])
ROPE = jax_kv.RoPE(rotary_dim=4, scaling=jax_kv.YaRNScaling(2.0, 16))


def with_kvcache(q, cache, k, lengths):
    options = {"cache_seqlens": lengths, "alibi_slopes": PER_HEAD, "causal": True, "return_softmax_lse": True}
    return jax_kv.flash_attn_with_kvcache(q, cache, -cache, k, -k, TABLE, -TABLE, **options)


def varlen_with_gradients(q, k, offsets):
    def attend(q, k):
        return jax_kv.flash_attn_varlen_func(q, k, -k, offsets, offsets, 8, 8, alibi_slopes=PER_HEAD)

    out, pull = jax.vjp(attend, q, k)
    return out, pull(out)


def varlen_in_pages(q, pages, table):
    offsets = np.arange(5)
    return jax_kv.flash_attn_varlen_func(q, pages, -pages, 2 * offsets, 5 * offsets, 2, 5, block_table=table)


def unpad_and_pad(x, mask):
    packed, indices, offsets, _, lengths = unpad_input(x, mask)
    return packed, indices, offsets, lengths, pad_input(packed, indices, *mask.shape)


def uncached_with_gradients(query, key, mask, ids, per_head):
    def attend(query, key):
        options = {"mask": mask, "segment_ids": ids, "alibi_slopes": per_head, "sinks": per_head}
        return jax_kv.attend(query, key, -key, None, **options)[0]

    out, pull = jax.vjp(attend, query, key)
    return out, pull(out)


def fixed(key, shape, dtype):
    return np.random.default_rng(shape).normal(0, 0.3, shape).astype(dtype)


LAYER = {"num_kv_heads": 2, "head_dim": 8, "rope": ROPE, "qk_norm": True, "kernel_init": fixed}


def nnx_in_training(x, mask, ids):
    layer = jax_kv.nnx.CachedAttention(8, 4, **LAYER, rngs=nnx.Rngs(0))
    return layer(x, None, mask=mask, segment_ids=ids)[0]


def linen_with_a_cache(x, mask):
    layer, mesh = jax_kv.linen.CachedAttention(8, 4, **LAYER), jax.typeof(x).sharding.mesh
    cache = layer.init_cache(4, 8, sharding=None if mesh.empty else split(ROWS))
    return layer.init_with_output(jax.random.key(0), x, cache, mask=mask)[0][0]


CALLS = {
    "with_kvcache": (with_kvcache, QUERY, CACHE, KEY, PER_ROW),
    "varlen": (varlen_with_gradients, QUERY.reshape(8, 4, 8), KEY.reshape(8, 2, 8), OFFSETS),
    "varlen in pages": (varlen_in_pages, QUERY.reshape(8, 4, 8), CACHE, PER_ROW[:, None]),
    "bert_padding": (unpad_and_pad, QUERY, MASK),
    "rope": (ROPE, QUERY, IDS),
    "uncached": (uncached_with_gradients, QUERY, KEY, MASK, IDS, PER_HEAD),
    "nnx": (nnx_in_training, X, MASK, IDS),
    "linen": (linen_with_a_cache, X, MASK),
}
WHOLE, ROWS, SECOND, HEADS = P(), P("x"), P(None, "x"), P(None, None, "x")
# How each argument is split. The first of each list is run, and all are traced.
SPLITS = {
    "with_kvcache": [(ROWS, ROWS, ROWS, ROWS), (HEADS, HEADS, HEADS, ROWS), (WHOLE, ROWS, WHOLE, WHOLE)],
    "varlen": [(SECOND, SECOND, WHOLE), (ROWS, ROWS, ROWS)],
    "varlen in pages": [(SECOND, HEADS, WHOLE), (ROWS, ROWS, ROWS)],
    "bert_padding": [(ROWS, ROWS), (HEADS, WHOLE), (WHOLE, ROWS), (SECOND, SECOND)],
    "rope": [(HEADS, ROWS), (ROWS, ROWS), (WHOLE, ROWS), (P(None, None, None, "x"), WHOLE)],
    "uncached": [(HEADS, HEADS, ROWS, ROWS, WHOLE), (ROWS,) * 5, (ROWS, WHOLE, WHOLE, WHOLE, WHOLE)],
    "nnx": [(ROWS, ROWS, ROWS), (WHOLE, ROWS, WHOLE), (SECOND, SECOND, SECOND)],
    "linen": [(WHOLE, ROWS), (ROWS, ROWS)],
}


def calls(*quick):
    """Parametrises a test over all the calls, of which only the `quick` are not exhaustive."""
    return pytest.mark.parametrize("name", only(quick, CALLS))


def split(spec):
    return jax.NamedSharding(jax.make_mesh((2,), ("x",)), spec)


@functools.cache
def expected(name):
    function, *arguments = CALLS[name]
    return jax.device_get(jax.jit(function)(*arguments))


def assert_as_expected(name, results):
    same = functools.partial(np.testing.assert_allclose, atol=2e-5, equal_nan=False)
    jax.tree.map(same, jax.device_get(results), expected(name))


@calls("bert_padding", "rope")
def test_arguments_may_be_split_over_explicit_axes(name):
    function, *arguments = CALLS[name]
    placed = [jax.device_put(arguments, list(map(split, specs))) for specs in SPLITS[name]]
    results = jax.jit(function)(*placed[0])
    assert_as_expected(name, results)
    with jax.set_mesh(split(WHOLE).mesh):
        for others in placed[1:]:
            shapes = jax.eval_shape(function, *others)
            assert jax.tree.map(jnp.shape, shapes) == jax.tree.map(jnp.shape, results)


def test_results_are_split_like_their_arguments_without_jit_too():
    x, mask, positions = jax.device_put((QUERY, MASK, IDS), split(ROWS))
    packed, *_, padded = results = unpad_and_pad(x, mask)
    assert_as_expected("bert_padding", results)
    for result in (packed, padded, ROPE(x, positions)):
        assert result.sharding.is_equivalent_to(split(ROWS), result.ndim)


def test_rows_that_the_devices_cannot_share_evenly_are_padded_whole():
    packed = jax.device_put(np.float32([1, 2, 3, 4]), split(ROWS))
    assert pad_input(packed, [0, 1, 3, 6], 3, 2).tolist() == [[1, 2], [0, 3], [0, 0]]


@calls("with_kvcache", "varlen", "bert_padding", "rope", "nnx")
def test_strict_modes_find_no_promotion_and_no_transfer(name):
    function, *arguments = CALLS[name]
    if name not in ("nnx", "linen"):  # Flax itself promotes between the input and the parameters.
        arguments = [
            array.astype(jnp.bfloat16) if array.dtype == np.float32 else array for array in arguments
        ]
    arguments = jax.device_put(arguments)
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
    ):
        lowered = jax.jit(function).lower(*arguments)
    assert jax.tree.leaves(lowered.out_info)[0].dtype == arguments[0].dtype


@calls("rope")
def test_checkify_finds_nothing_to_report(name):
    function, *arguments = CALLS[name]
    checked, arguments = (
        jax.jit(checkify.checkify(function, checkify.float_checks)),
        jax.device_put(arguments),
    )
    with jax.transfer_guard("disallow"):
        error, results = checked(*arguments)
    assert error.get() is None
    assert_as_expected(name, results)
