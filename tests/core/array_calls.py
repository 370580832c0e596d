"""A call of each function and layer that takes plain arrays, with its arguments."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from jax import P

import jax_kv
from jax_kv.bert_padding import pad_input, unpad_input
from tests.marks import only

normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
QUERY, KEY, CACHE, X = normal((4, 2, 4, 8)), normal((4, 2, 2, 8)), normal((4, 16, 2, 8)), normal((4, 2, 8))
PER_HEAD, TABLE = normal(4), normal((16, 4))
MASK, IDS = np.array([[1, 1], [0, 1], [0, 0], [1, 0]], bool), np.int32([[1, 1], [2, 3], [4, 4], [5, 6]])
PER_ROW, OFFSETS = np.int32([3, 0, 2, 1]), np.int32([0, 3, 5, 8])
ROPE = jax_kv.RoPE(rotary_dim=4, scaling=jax_kv.YaRNScaling(2.0, 16))
WHOLE, ROWS, SECOND, HEADS = P(), P("x"), P(None, "x"), P(None, None, "x")


def split(spec):
    return jax.NamedSharding(jax.make_mesh((2,), ("x",)), spec)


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


def calls(*quick):
    """Parametrises a test over all the calls, of which only the `quick` are not exhaustive."""
    return pytest.mark.parametrize("name", only(quick, CALLS))


@functools.cache
def expected(name):
    function, *arguments = CALLS[name]
    return jax.device_get(jax.jit(function)(*arguments))


def assert_as_expected(name, results):
    same = functools.partial(np.testing.assert_allclose, atol=2e-5, equal_nan=False)
    jax.tree.map(same, jax.device_get(results), expected(name))
