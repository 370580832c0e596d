"""Wrong shapes, dtypes and options each get one clear message."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from jax_kv import KVCache, UnsupportedError
from tests.core.helpers import BF16, poisoned
from tests.core.valid_call import SHAPE, call, zeros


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
    ],
)
def test_row_operations(operation, error, message):
    with pytest.raises(error, match=message):
        operation(KVCache.create(**SHAPE))


def test_huge_numbers_saturate_instead_of_wrapping():
    out, cache = call(value=np.ones((2, 3, 2, 32), BF16), window=2**40)
    assert (out == 1).all()
    assert cache.rewind(2**32).lengths.tolist() == [0, 0]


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
    ("dtype", "dim", "message"), [(jnp.float32, 32, "not float32"), (BF16, 512, "up to 256")]
)
def test_kernel_says_what_it_cannot_do(dtype, dim, message):
    token = zeros(2, 1, 1, dim, dtype=dtype)
    with pytest.raises(UnsupportedError, match=message):
        jax_kv.attend(
            token, token, token, poisoned(head_dim=dim, dtype=dtype), implementation="pallas_interpret"
        )
