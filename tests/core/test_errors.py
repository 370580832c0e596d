"""Wrong shapes, dtypes and options, and forms that exclude each other, each get one clear message."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from jax_kv import CacheOverflowError, KVCache, UnsupportedError
from tests import internals
from tests.core.helpers import BF16, poisoned, ramp

SHAPE = {"batch_size": 2, "capacity": 100, "num_kv_heads": 2, "head_dim": 32}


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


def call(**changes):
    tokens = {"query": zeros(2, 3, 4, 32), "key": zeros(2, 3, 2, 32), "value": zeros(2, 3, 2, 32)}
    return jax_kv.attend(**{**tokens, "cache": KVCache.create(**SHAPE), **changes})


MASK, SEES, IDS = np.ones((2, 3), bool), np.ones((2, 3, 3), bool), np.zeros((2, 3), int)
KEY = zeros(2, 3, 2, 32)
PACKED = {"query": zeros(1, 3, 4, 32), "key": KEY[:1], "value": KEY[:1], "cu_seqlens": [0, 1, 3]}
READS = {"key": None, "value": None}


def put_from(**kind):
    return lambda cache: cache.put([0, 1], KVCache.create(**SHAPE, **kind))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity": 0}, ValueError, "capacity must be at least 1, got 0"),
        ({"capacity": 2**30}, ValueError, "capacity must be at most"),
        ({"page_size": 2**70}, ValueError, "page_size must be at most 536,870,912"),
        ({"batch_size": 2**70}, ValueError, "batch_size must be at most"),
        (
            {"batch_size": 2**29, "capacity": 2**29, "num_layers": 2**29},
            MemoryError,
            "does not fit the device",
        ),
        ({"batch_size": 2.0}, TypeError, "batch_size must be a Python int"),
        ({"num_layers": True}, TypeError, "num_layers must be a Python int"),
        ({"dtype": jnp.int8}, TypeError, "dtype must be float32, bfloat16 or float16, got int8"),
        ({"ring": 128}, TypeError, "ring must be True or False"),
        ({"quantize": "int4"}, ValueError, "quantize must be 'int8', 'fp8' or None"),
        ({"page_size": 24}, ValueError, "power of two from 16"),
        ({"page_size": 8}, ValueError, "power of two from 16"),
        ({"num_pages": 8}, ValueError, "pass page_size too"),
        ({"ring": True, "page_size": 16}, ValueError, "ring and page_size do not combine"),
        ({"sharding": jax.P("x")}, TypeError, "sharding must be a NamedSharding"),
        ({"batch_size": 2**16, "capacity": 2**26}, MemoryError, r"A cache of 1,048,577\.\d GiB"),
    ],
)
def test_create(options, error, message):
    with pytest.raises(error, match=message):
        KVCache.create(**{**SHAPE, **options})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"query": zeros(2, 3, 128)},
            ValueError,
            r"query must be of shape \[B, T, H, D\], got \[2, 3, 128\]",
        ),
        ({"query": zeros(2, 3, 3, 32)}, ValueError, "query has 3 heads and key has 2"),
        ({"key": zeros(2, 2, 3, 32)}, ValueError, r"key must be of shape \[2, 3, K, 32\]"),
        ({"value": zeros(2, 3, 1, 32)}, ValueError, "value must be of shape"),
        ({"key": zeros(2, 3, 1, 32), "value": zeros(2, 3, 1, 32)}, ValueError, "to match the cache"),
        ({"key": zeros(2, 3, 2, 32, dtype="f")}, TypeError, "key is float32, but the cache is bfloat16"),
        ({"cache": {}}, TypeError, "cache must be a KVCache or None, got dict"),
        ({"mask": np.ones((2, 100))}, ValueError, r"mask must be of shape \[2, 3\]"),
        ({"mask": np.full((2, 3), -1e9)}, ValueError, "mask must hold 1 at real tokens and 0 at padding"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": (3, 0)}, ValueError, "window must be a scalar"),
        ({"window": 2.5}, TypeError, "window must be int"),
        ({"softcap": 0}, ValueError, "softcap must be a finite positive number"),
        ({"scale": np.nan}, ValueError, "scale must be a finite number"),
        (
            {"alibi_slopes": np.ones(2)},
            ValueError,
            r"alibi_slopes must be of shape \[4\] or of shape \[2, 4\]",
        ),
        ({"sinks": np.ones(2)}, ValueError, "sinks must be of shape"),
        ({"layer": 0}, ValueError, "no stacked layers"),
        ({"layer": 0, "cache": None}, ValueError, "cache is None"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be None or one of"),
        ({"implementation": "pallas", "cache": None}, UnsupportedError, "needs a cache"),
        ({"causal": False, "window": 9}, ValueError, r"causal=False.*with window.*abs\(i - j\) < window"),
        ({"causal": False, "alibi_slopes": np.ones(4)}, ValueError, "causal=False.*with alibi_slopes"),
        ({"causal": False, "chunk_mask": SEES}, ValueError, "causal=False.*with chunk_mask"),
        ({"causal": False, "window": 9, "cache": None}, ValueError, "causal=False.*with window"),
        ({"causal": 0}, TypeError, "causal must be True or False"),
        ({"return_lse": "yes"}, TypeError, "return_lse must be True or False"),
        ({"batch_invariant": None}, TypeError, "batch_invariant must be True or False"),
        ({"chunk_mask": SEES[0]}, ValueError, r"chunk_mask must be of shape \[2, 3, 3\], got \[3, 3\]"),
        ({"chunk_mask": SEES[:, None]}, ValueError, r"chunk_mask must be of shape \[2, 3, 3\]"),
        ({"chunk_mask": SEES * -1e9}, TypeError, "chunk_mask must be bool"),
        ({"segment_ids": IDS}, ValueError, "segment_ids.*needs cache=None"),
        ({"segment_ids": IDS[0], "cache": None}, ValueError, r"segment_ids must be of shape \[2, 3\]"),
        ({"segment_ids": IDS * 0.5, "cache": None}, TypeError, "segment_ids must be int"),
        ({**PACKED, "cache": None}, ValueError, "cu_seqlens.*With cache=None, use segment_ids"),
        ({**PACKED, "mask": MASK[:1]}, ValueError, "cu_seqlens cannot be combined with mask"),
        ({**PACKED, "chunk_mask": SEES[:1]}, ValueError, "cu_seqlens cannot be combined with chunk_mask"),
        ({**PACKED, "cu_seqlens": [0, 3]}, ValueError, r"cu_seqlens must be of shape \[3\], got \[2\]"),
        ({**PACKED, "cu_seqlens": [0.0, 1.0, 3.0]}, TypeError, "cu_seqlens must be int"),
        ({**PACKED, "cu_seqlens": None}, ValueError, "1 rows, but the cache has 2.*pass cu_seqlens"),
        ({**PACKED, "alibi_slopes": np.ones((1, 4))}, ValueError, r"alibi_slopes must be.*\[2, 4\]"),
        ({"cu_seqlens": [0, 1, 3]}, ValueError, r"must be packed as \[1, N, \.\.\.\]"),
        ({"key": zeros(2, 5, 2, 32), "cache": None}, ValueError, "cross-attention.*flash_attn_varlen_func"),
        ({"key": None}, ValueError, "key is None, but value is not"),
        ({"value": None}, ValueError, "value is None.*values_in_keys"),
        ({"value": None, "cache": None}, ValueError, "both key and value are needed"),
        ({**READS, "cache": None}, ValueError, "both key and value are needed"),
        ({**READS, "query": zeros(2, 3, 3, 32)}, ValueError, "query has 3 heads and the cache has 2"),
        ({**READS, "query": zeros(2, 3, 4, 16)}, ValueError, r"query, to match the cache, must be.*32\]"),
        ({**READS, "query": zeros(2, 3, 4, 32, dtype="f")}, TypeError, "query is float32, but the cache"),
        ({"value": zeros(2, 3, 2, 16)}, ValueError, r"value must be of shape \[2, 3, 2, 32\]"),
    ],
)
def test_attend(changes, error, message):
    with pytest.raises(error, match=message):
        call(**changes)


def test_options_that_depend_on_the_cache():
    stacked, ring = KVCache.create(**SHAPE, num_layers=2), KVCache.create(**SHAPE, ring=True)
    with pytest.raises(ValueError, match="stacks 2 layers: pass layer="):
        call(cache=stacked)
    with pytest.raises(ValueError, match="layer must be below 2, got 2"):
        call(cache=stacked, layer=2)
    with pytest.raises(ValueError, match="at most the ring's capacity of 100, got 101"):
        call(cache=ring, window=101)
    with pytest.raises(ValueError, match="sliced or stacked"):
        call(cache=jax.tree.map(lambda x: x[None], ring))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ({"ring": True}, {"causal": False}, "causal=False.*with a ring"),
        ({"ring": True}, {"causal": False, **READS}, "causal=False.*with a ring"),
        ({"values_in_keys": True}, {}, "values_in_keys.*pass value=None"),
        ({"value_dim": 16}, {}, r"value must be of shape \[2, 3, 2, 16\]"),
        ({"value_dim": 0}, {}, "value_dim must be at least 1"),
        ({"value_dim": 33, "values_in_keys": True}, {}, r"value_dim \(33\) must be at most head_dim \(32\)"),
    ],
)
def test_forms_that_a_kind_of_cache_excludes(kind, changes, message):
    with pytest.raises(ValueError, match=message):
        call(cache=KVCache.create(**SHAPE, **kind), **changes)


def test_a_traced_flag_is_told_to_be_static():
    with pytest.raises(TypeError, match=r"causal must be True or False.*static"):
        jax.jit(jax_kv.attend)(KEY, KEY, KEY, None, causal=False)


@pytest.mark.parametrize(
    ("operation", "error", "message"),
    [
        (lambda cache: cache.reset([0, 1]), TypeError, "not indices.*must be bool"),
        (lambda cache: cache.resume([True]), ValueError, r"shape \[2\]"),
        (lambda cache: cache.rewind(-1), ValueError, "n must be at least 0, got -1"),
        (lambda cache: cache.rewind(1.0), TypeError, "n must be int"),
        (lambda cache: cache.take([0, 2]), ValueError, "indices must be below 2, got 2"),
        (lambda cache: cache.take([-1]), ValueError, "indices must be at least 0"),
        (lambda cache: cache.take([True, False]), TypeError, "indices must be int"),
        (lambda cache: cache.take([]), ValueError, "at least one row"),
        (lambda cache: cache.put([1, 1], cache), ValueError, "each row at most once"),
        (lambda cache: cache.put([1], cache), ValueError, r"indices must be of shape \[2\]"),
        (lambda cache: cache.put([0, 1], poisoned()), ValueError, "num_kv_heads: it has 1, not 2"),
        (lambda cache: jax.tree.map(lambda x: x[None], cache).reset(), ValueError, "with take"),
        (lambda cache: cache.positions(np.ones((3, 1))), ValueError, r"mask must be of shape \[2, T\]"),
        (lambda cache: cache.append(KEY, None), ValueError, "value is None"),
        (lambda cache: cache.append(None, None), TypeError, "key.*must be float, got None"),
        (lambda cache: cache.append(KEY[:1], KEY[:1]), ValueError, "1 rows, but the cache has 2"),
        (lambda cache: cache.append(KEY, KEY, mask=MASK.T), ValueError, r"mask must be of shape \[2, 3\]"),
        (lambda cache: cache.append(KEY, KEY, layer=0), ValueError, "no stacked layers"),
        (lambda cache: cache.append(KEY, KEY.astype("f")), TypeError, "value is float32"),
        (
            lambda cache: cache.append(KEY[:1], KEY[:1], mask=MASK[:1], cu_seqlens=[0, 1, 3]),
            ValueError,
            "cu_seqlens cannot be combined with mask",
        ),
        (lambda cache: cache.keep(MASK[0]), ValueError, r"mask.*must be of shape \[2, T\]"),
        (lambda cache: cache.keep(IDS), TypeError, "not indices.*must be bool"),
        (lambda cache: cache.positions(4, chunk_mask=SEES), ValueError, r"chunk_mask must be.*\[2, 4, 4\]"),
        (lambda cache: cache.positions(MASK[:1], cu_seqlens=[0, 1, 3]), ValueError, "combined with mask"),
        (
            lambda cache: cache.positions(3, chunk_mask=SEES[:1], cu_seqlens=[0, 1, 3]),
            ValueError,
            "combined with chunk_mask",
        ),
        (put_from(value_dim=16), ValueError, "value_dim: it has 16, not 32"),
        (put_from(values_in_keys=True), ValueError, "values_in_keys: it has True, not False"),
    ],
)
def test_cache_operations(operation, error, message):
    with pytest.raises(error, match=message):
        operation(KVCache.create(**SHAPE))


def test_huge_numbers_saturate_instead_of_wrapping():
    out, cache = call(value=np.ones((2, 3, 2, 32), BF16), window=2**40)
    assert (out == 1).all()
    assert cache.rewind(2**32).lengths.tolist() == [0, 0]


def test_sizes_past_a_limit_name_that_limit():
    with pytest.raises(MemoryError, match="1048576 rows of 1,048,576 tokens"):
        KVCache.create(batch_size=2**20, capacity=2**20, num_kv_heads=1, head_dim=16, page_size=16)
    with pytest.raises(ValueError, match="count of tokens must be at most 536,870,912"):
        poisoned().positions(2**62)

    ring = internals.set_ring_length(poisoned(ring=True), 2**30 - 2)
    with pytest.raises(CacheOverflowError, match=r"Row 1, .* a ring counts at most 1,073,741,823 tokens"):
        ramp(ring, [1, 2], 6)


@pytest.mark.native
def test_only_none_falls_back_and_it_says_why(caplog):
    with jax.default_device(jax.devices("cpu")[0]), caplog.at_level(logging.DEBUG, "jax_kv"):
        call()
        with pytest.raises(UnsupportedError, match="NVIDIA GPU"):
            call(implementation="pallas")
    assert "uses the 'cpu' back end: the GPU kernel needs an NVIDIA GPU" in caplog.text


def test_old_jax_is_named(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 1))
    with pytest.raises(UnsupportedError, match=r"needs JAX 0\.11\.2 or newer"):
        call(implementation="pallas_interpret")


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("dtype", "dim", "message"), [(jnp.float32, 32, "not float32"), (BF16, 584, "up to 576")]
)
def test_kernel_says_what_it_cannot_do(dtype, dim, message):
    token = zeros(2, 1, 1, dim, dtype=dtype)
    with pytest.raises(UnsupportedError, match=message):
        jax_kv.attend(
            token, token, token, poisoned(head_dim=dim, dtype=dtype), implementation="pallas_interpret"
        )


@pytest.mark.kernel
@pytest.mark.parametrize(
    "kind", [{"head_dim": 640, "value_dim": 512, "values_in_keys": True}, {"head_dim": 64, "value_dim": 640}]
)
def test_gpu_kernel_refuses_a_wide_head_by_name(kind):
    query = zeros(2, 1, 1, kind["head_dim"])
    with pytest.raises(UnsupportedError, match=r"pallas_interpret.*up to 576"):
        jax_kv.attend(query, None, None, poisoned(**kind), implementation="pallas_interpret")


@pytest.mark.parametrize("function", ["attend", "flash_attn_with_kvcache", "flash_attn_varlen_func"])
def test_a_back_end_is_never_given_a_scoring_option_that_it_would_ignore(function):
    tokens = zeros(1, 4, 2, 32)
    packed = *[tokens[0]] * 3, [0, 4], [0, 4], 4, 4
    run = {
        "attend": call,
        "flash_attn_with_kvcache": functools.partial(jax_kv.flash_attn_with_kvcache, *[tokens] * 3),
        "flash_attn_varlen_func": functools.partial(jax_kv.flash_attn_varlen_func, *packed),
    }[function]
    backend = internals.BackendWithoutFeatures()
    run(implementation=backend)
    with pytest.raises(UnsupportedError, match="does not support softcap"):
        run(implementation=backend, softcap=5.0)


def test_a_back_end_is_never_given_a_kind_of_cache_that_it_does_not_know():
    cache = KVCache.create(**SHAPE, ring=True, quantize="fp8")
    with pytest.raises(UnsupportedError, match="does not support fp8, ring"):
        call(cache=cache, implementation=internals.BackendWithoutFeatures())
