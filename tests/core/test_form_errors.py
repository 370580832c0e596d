"""Forms that exclude each other, or have the wrong shape, are refused by name."""

import jax
import numpy as np
import pytest

import jax_kv
from jax_kv import KVCache, UnsupportedError
from tests.core.helpers import poisoned
from tests.core.valid_call import SHAPE, call, zeros

MASK, SEES, IDS = np.ones((2, 3), bool), np.ones((2, 3, 3), bool), np.zeros((2, 3), int)
KEY = zeros(2, 3, 2, 32)
PACKED = {"query": zeros(1, 3, 4, 32), "key": KEY[:1], "value": KEY[:1], "cu_seqlens": [0, 1, 3]}
READS = {"key": None, "value": None}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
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
def test_options_that_depend_on_the_cache(kind, changes, message):
    with pytest.raises(ValueError, match=message):
        call(cache=KVCache.create(**SHAPE, **kind), **changes)


def put_from(**kind):
    return lambda cache: cache.put([0, 1], KVCache.create(**SHAPE, **kind))


@pytest.mark.parametrize(
    ("operation", "error", "message"),
    [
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


def test_a_traced_flag_is_told_to_be_static():
    with pytest.raises(TypeError, match=r"causal must be True or False.*static"):
        jax.jit(jax_kv.attend)(KEY, KEY, KEY, None, causal=False)


@pytest.mark.kernel
@pytest.mark.parametrize(
    "kind", [{"head_dim": 576, "value_dim": 512, "values_in_keys": True}, {"head_dim": 64, "value_dim": 512}]
)
def test_gpu_kernel_refuses_a_wide_head_by_name(kind):
    query = zeros(2, 1, 1, kind["head_dim"])
    with pytest.raises(UnsupportedError, match=r"pallas_interpret.*up to 256"):
        jax_kv.attend(query, None, None, poisoned(**kind), implementation="pallas_interpret")
