"""What 8 bits keep and what they lose."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from tests.core.helpers import BF16, poisoned

FORMATS = pytest.mark.parametrize("quantize", ["int8", "fp8"])


@FORMATS
@pytest.mark.parametrize("layout", [{}, {"page_size": 16}, {"ring": True}], ids=str)
def test_takes_little_more_than_half_the_bytes(quantize, layout):
    shape = {"batch_size": 2, "capacity": 1024, "num_kv_heads": 2, "head_dim": 128, **layout}
    assert (
        jax_kv.KVCache.create(**shape, quantize=quantize).nbytes
        <= 0.55 * jax_kv.KVCache.create(**shape).nbytes
    )


@pytest.mark.parametrize("quantize", [None, "int8", "fp8"])
def test_a_small_feature_survives_beside_a_huge_shared_one(quantize):
    query, key, value = (
        np.array(x, np.float32)[None, :, None]
        for x in ([[0, 4]] * 2, [[200, 0.5], [200, -0.5]], [[1, 1], [0, 0]])
    )
    out, _ = jax_kv.attend(query, key, value, poisoned(1, 2, 1, 2, jnp.float32, quantize=quantize), scale=1)
    assert out[0, 1, 0, 0] == pytest.approx(0.982, abs=1e-3)


@FORMATS
def test_zero_and_small_tokens_survive(implementation, quantize):
    value = np.broadcast_to(np.array([0, 0.01], BF16)[:, None, None, None], (2, 1, 1, 32))
    out, _ = jax_kv.attend(value, value, value, poisoned(quantize=quantize), implementation=implementation)
    np.testing.assert_array_equal(out, value)


@pytest.mark.parametrize(("quantize", "step"), [("int8", 1 / 127), ("fp8", 32 / 448)])
def test_error_is_half_a_step_and_nan_stays_nan(quantize, step):
    key = np.random.default_rng(0).normal(size=(2, 6, 1, 32)).astype(np.float32)
    key[1, 4, 0, 7], key[1, 5, 0, 7] = np.nan, np.inf
    _, cache = jax_kv.attend(key, key, key, poisoned(dtype=jnp.float32, quantize=quantize))
    got = np.asarray(cache.read()[0][:, :6])
    assert (np.abs(got[0] - key[0]) <= 0.5001 * step * np.abs(key[0]).max(-1, keepdims=True)).all()
    assert not np.isfinite(got[1, 4:, 0, 7]).any()


@FORMATS
@pytest.mark.parametrize("infinity", [np.inf, -np.inf])
def test_a_soft_cap_does_not_hide_an_infinite_key(quick_implementation, quantize, infinity):
    ones = np.ones((2, 1, 1, 32), BF16)
    key = ones.copy()
    key[0, 0, 0, 0] = infinity
    cache = poisoned(quantize=quantize)
    out, _ = jax_kv.attend(ones, key, ones, cache, softcap=30.0, implementation=quick_implementation)
    np.testing.assert_array_equal(np.asarray(out, np.float32)[:, 0, 0, 0], [np.nan, 1])


def test_every_finite_fp8_number_is_decoded_exactly():
    bits = np.array([byte for byte in range(256) if byte & 0x7F != 0x7F], np.uint8)
    value = bits.view(jnp.float8_e4m3fn).astype(np.float32).reshape(1, 1, 1, -1)  # So the scale is 1.
    cache = poisoned(1, 1, head_dim=bits.size, dtype=jnp.float32, quantize="fp8").append(value, value)
    np.testing.assert_array_equal(cache.read()[1], value)


@pytest.mark.parametrize("count", [1, 32])
def test_light_keys_with_small_float16_values_keep_their_weight(implementation, count):
    """One heavy key has no value, so the output is all that of the light keys, whose logits are 9 lower."""
    keys, values = np.zeros((2, 1, 400, 1, 32), np.float16)
    keys[0, 0, 0, 0], values[0, 1:] = 9, 127 / 2**12
    cache = poisoned(1, 500, dtype=np.float16, quantize="int8")
    _, cache = jax_kv.attend(keys, keys, values, cache, implementation="xla")
    query, new = np.ones((1, count, 1, 32), np.float16), np.s_[:, 1 : count + 1]
    out, _ = jax_kv.attend(query, keys[new], values[new], cache, scale=1.0, implementation=implementation)
    np.testing.assert_allclose(out[0, 0].astype(np.float32), 127 / 2**12 * 400 / (np.exp(9) + 400), rtol=2e-3)
