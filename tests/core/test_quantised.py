"""What 8 bits keep and what they lose.

Keys that lie close to one large vector, their offset, are held exactly only if that is subtracted.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_kv
from tests.core.helpers import (
    BF16,
    assert_close,
    jitted,
    poisoned,
    spoil_padding,
)
from tests.marks import exhaustive

FORMATS = pytest.mark.parametrize("quantize", ["int8", "fp8"])
DIM, TOKENS = 32, 24
LARGEST = {"int8": 127 / 128, "fp8": 7 / 8}  # With this as its largest number, a vector's scale is 2^-n.
SCORING = {"softcap": 50.0, "sinks": np.float32([1, -1, 0, 2]), "scale": -0.25}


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


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_keys_too_large_for_float16_load_as_infinity(quantize, tmp_path):
    x = np.zeros((1, 3, 1, 32), np.float32)
    x[0, :, 0, 0] = 1e5, -1e5, 3
    jax_kv.save_cache(tmp_path / "cache", poisoned(1, dtype=jnp.float32, quantize=quantize).append(x, x))
    for options in ({}, {"quantize": None}):
        for part in jax_kv.load_cache(tmp_path / "cache", dtype="float16", **options).read():
            assert part[0, :3, 0, 0].tolist() == [np.inf, -np.inf, 3]


def keys_near_offsets(rng, quantize="int8", rows=2):
    """`[rows, TOKENS, 2, DIM]`, exact in bf16. Each row and head has its own offset, which its first key is.

    The sixth key is far from the offset, and exact as it is.
    """
    offsets = np.zeros((rows, 1, 2, DIM))
    offsets[..., 1:3] = rng.choice([-12, -9, 10, 14], (rows, 1, 2, 2))
    small = rng.integers(-6, 7, (rows, TOKENS, 2, DIM)) / 8
    small[..., 0], small[:, 0] = LARGEST[quantize], 0
    keys = offsets + small
    keys[:, 5] = small[:, 5]
    return keys.astype(BF16)


def inputs(quantize="int8"):
    rng = np.random.default_rng(0)
    keys, values = (
        keys_near_offsets(rng, quantize),
        rng.integers(-1, 2, (2, TOKENS, 2, DIM)) * LARGEST[quantize],
    )
    return rng.normal(size=(2, TOKENS, 4, DIM)).astype(BF16), keys, values.astype(BF16)


def expected(query, key, value, **options):
    arrays = (array.astype(np.float32) for array in (query, key, value))
    out, _, lse = jitted(*arrays, None, return_lse=True, **SCORING, **options)
    return np.asarray(out), np.asarray(lse)


def create(**options):
    return poisoned(**{"capacity": 32, "num_kv_heads": 2, "quantize": "int8"} | options)


def held(cache, layer=None):
    return np.asarray(cache.read(layer)[0][:, :TOKENS])


@pytest.mark.parametrize(
    "options",
    [
        {"page_size": 16, "num_layers": 2},
        exhaustive({"ring": True, "capacity": 8, "quantize": "fp8"}),
        exhaustive({"values_in_keys": True, "value_dim": 16}),
    ],
    ids=["paged", "ring", "mla"],
)
def test_prefill_then_decode_equal_no_cache(implementation, options):
    """Row 0 begins after padding in a prefill, and row 1 after padding in a step of few tokens."""
    query, key, value = inputs(options.get("quantize", "int8"))
    mla, window = "value_dim" in options, {"window": 8} if "ring" in options else {}
    want = expected(query, key, key[..., :16] if mla else value, **window)
    cache, layer = create(**options), 1 if "num_layers" in options else None
    settings = SCORING | window | {"layer": layer, "return_lse": True, "implementation": implementation}
    for counts, width in (([19, 0], 20), ([3, 2], 3), ([2, 3], 3)):
        mask = np.arange(width) >= width - np.array(counts)[:, None]
        places = np.arange(2)[:, None], np.asarray(cache.positions(mask))
        new = spoil_padding([array[places] for array in (query, key, value)], mask)
        out, cache, lse = jitted(*new[:2], None if mla else new[2], cache, mask=mask, **settings)
        out, lse = np.asarray(out), np.asarray(lse)
        size = np.where(np.isin(np.arange(16), [1, 2]), 16, 1) if mla else 1  # MLA's values have the offsets.
        assert_close((out[mask] / size).astype(BF16), want[0][places][mask] / size)
        np.testing.assert_allclose(lse[mask], want[1][places][mask], atol=1e-3)


def test_what_is_stored_owes_nothing_to_the_chunks_or_to_an_earlier_use_of_the_row():
    _, key, value = inputs()
    cache = create().append(key, value)
    np.testing.assert_array_equal(held(cache), key)
    mask = np.arange(TOKENS) < np.array([[0], [7]])
    cache = cache.reset().append(-key, value, mask=mask).rewind(7).append(key, value, mask=mask)
    np.testing.assert_array_equal(held(cache.append(key, value, mask=~mask)), key)
    packed = (array.reshape(1, -1, 2, DIM) for array in (key, value))
    np.testing.assert_array_equal(held(cache.reset().append(*packed, cu_seqlens=[0, 24, 48])), key)


@pytest.mark.exhaustive
def test_each_packed_row_gets_its_own_first_key(implementation):
    query, key, value = inputs()
    cache = create()
    for counts, places in (
        ([0, 0, 20], np.s_[[1] * 20, np.arange(20)]),
        ([0, 18, 20], np.s_[[0] * 18 + [1] * 2, [*range(18), 20, 21]]),
    ):
        new = (array[places][None] for array in (query, key, value))
        _, cache = jitted(*new, cache, cu_seqlens=np.array(counts), implementation=implementation)
    np.testing.assert_array_equal(held(cache)[0, :18], key[0, :18])
    np.testing.assert_array_equal(held(cache)[1, :22], key[1, :22])


@pytest.mark.parametrize("count", [8, exhaustive(20)])
def test_int8_rounding_errors_cancel_along_the_offset(implementation, count, tmp_path):
    """Rounded to the nearest code, a key's errors would add up to 1.6 codes there, as a root mean square."""
    rng = np.random.default_rng(0)
    signs = rng.choice([-1, 1], (2, 1, 2, DIM))
    differences = rng.normal(size=(2, count, 2, DIM)) * (np.arange(count) > 0)[:, None, None]
    key = (4 * signs + differences).astype(np.float16)
    _, cache = jitted(key, key, key, create(dtype=np.float16), implementation=implementation)
    jax_kv.save_cache(tmp_path / "cache", cache)  # Read as float16, the keys would be rounded again.
    stored = held(jax_kv.load_cache(tmp_path / "cache", dtype=np.float32))[:, 1:count]
    errors = (stored - key[:, 1:]) / (np.abs(differences[:, 1:]).max(-1, keepdims=True) / 127)
    assert np.abs(errors).max() < 0.75
    assert np.sqrt(np.mean((errors * signs).sum(-1) ** 2)) < 1


def test_the_largest_float16_key_stays_finite():
    key = np.full((2, 2, 2, DIM), 40_000, np.float16)
    key[:, 1, :, :2] = 65_504, 10_000  # The first difference is rounded up.
    cache = create(dtype=np.float16, quantize="fp8").append(key, key)
    np.testing.assert_array_equal(held(cache)[:, :2], key)


@pytest.mark.parametrize("first", [1e4, np.inf, np.nan])
def test_a_first_key_unlike_the_others_does_them_no_harm(first):
    _, _, key = inputs()
    key[:, 0] = first
    np.testing.assert_array_equal(held(create().append(key, key))[:, 1:], key[:, 1:])


@pytest.mark.parametrize("other", [{"page_size": 16}, {"quantize": None}], ids=["paged", "unquantised"])
def test_offsets_move_with_their_rows(other, tmp_path):
    _, key, value = inputs()
    cache = create().append(key, value)
    there = create(**other).put([1, 0], cache)
    np.testing.assert_array_equal(held(there), key[::-1])
    np.testing.assert_array_equal(held(create().put([0, 1], there.take([1, 0]))), key)
    jax_kv.save_cache(tmp_path / "cache", cache)
    jax_kv.save_cache(tmp_path / "cache", jax_kv.load_cache(tmp_path / "cache", **other))
    np.testing.assert_array_equal(held(jax_kv.load_cache(tmp_path / "cache", quantize="int8")), key)


@pytest.mark.exhaustive
def test_a_shared_page_is_converted_with_the_offsets_of_a_row_that_has_its_tokens(tmp_path):
    _, key, value = inputs()
    cache = create(page_size=16, num_layers=2).append(key, value, layer=0)
    cache = cache.append(key, value, mask=np.tile(np.arange(TOKENS) < 4, (2, 1)), layer=1)
    jax_kv.save_cache(tmp_path / "cache", cache.take([0, 0]).rewind([4, 0]))
    np.testing.assert_array_equal(
        held(jax_kv.load_cache(tmp_path / "cache", quantize=None), 1)[1, :4], key[0, :4]
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(("sizes", "options"), [((2, 2), {"page_size": 16}), ((1, 4), {})], ids=str)
def test_offsets_on_a_mesh(sizes, options, tmp_path):
    sharding = jax.NamedSharding(jax.make_mesh(sizes, ("rows", "heads")), jax.P("rows", None, "heads"))
    query, key, value = inputs()
    out, cache = jitted(query, key, value, create(sharding=sharding, **options), **SCORING)
    assert_close(out, expected(query, key, value)[0])
    jax_kv.save_cache(tmp_path / "cache", cache.put([0, 1], cache.take([1, 0])))
    np.testing.assert_array_equal(held(jax_kv.load_cache(tmp_path / "cache")), key[::-1])


def test_each_layer_has_its_own_offsets(tmp_path):
    _, key, value = inputs()

    def filled(**options):
        return create(num_layers=2, **options).append(key, value, layer=0).append(-key, value, layer=1)

    cache, plain = filled(), filled(quantize=None)
    jax_kv.save_cache(tmp_path / "cache", cache)
    jax_kv.save_cache(tmp_path / "plain", plain)
    for each in (
        cache,
        plain.put([0, 1], cache),
        cache.reset().put([0, 1], plain),
        jax_kv.load_cache(tmp_path / "cache", quantize=None),
        jax_kv.load_cache(tmp_path / "plain", quantize="int8"),
    ):
        np.testing.assert_array_equal(held(each, 1), -key)
