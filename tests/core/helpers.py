"""Inputs and comparisons. Most tests keep to the same few shapes, because each new one is a compilation."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_kv
from tests import internals

BF16 = jnp.bfloat16
# For two rows of four query heads.
ALL_OPTIONS = {
    "scale": 0.3,
    "window": 50,
    "softcap": 5.0,
    "alibi_slopes": np.linspace(0.01, 0.2, 8, dtype=np.float32).reshape(2, 4),
    "sinks": np.linspace(-1, 4, 4, dtype=np.float32),
}

jitted = jax.jit(jax_kv.attend, static_argnames=("implementation", "causal", "return_lse", "batch_invariant"))


def poisoned(batch_size=2, capacity=100, num_kv_heads=1, head_dim=32, dtype=BF16, **options):
    """An empty cache with NaN in every slot."""
    shape = {"num_kv_heads": num_kv_heads, "head_dim": head_dim, "dtype": dtype}
    cache = jax_kv.KVCache.create(batch_size=batch_size, capacity=capacity, **shape, **options)

    def spoil(array):
        bits = np.full(array.shape, -1, f"i{array.dtype.itemsize}")  # All ones is NaN in every float format.
        return jax.device_put(bits.view(array.dtype), array.sharding if options.get("sharding") else None)

    return jax.tree.map(lambda leaf: spoil(leaf) if internals.holds_tokens(leaf) else leaf, cache)


def tokens(rng, batch, count, heads, kv_heads, dim, dtype=BF16, quantize=None, value_dim=None):
    """Sharp queries, so that every key matters, and keys and values that `quantize` holds exactly."""

    def vectors(dim, extremes):
        x = rng.uniform(-1, 1, (batch, count, kv_heads, dim))
        if quantize:
            x[..., :extremes] = np.sign(x[..., :extremes])
            x = (
                np.round(x * 127) / 128
                if quantize == "int8"
                else (x * 448).astype(jnp.float8_e4m3fn).astype(float) / 512
            )
            x *= 2.0 ** -rng.integers(0, 3, (batch, count, kv_heads, 1))
        return x.astype(dtype)

    return (
        (rng.normal(size=(batch, count, heads, dim)) * 4).astype(dtype),
        # Two keys then all but surely have opposite extremes, so neither is stored less the other.
        vectors(dim, extremes=20),
        vectors(value_dim or dim, extremes=1),
    )


def spoil_padding(arrays, mask):
    return [
        np.where(mask[..., None, None], x, np.asarray(bad, x.dtype))
        for x, bad in zip(arrays, (np.nan, np.inf, np.nan), strict=True)
    ]


def assert_close(out, expected):
    """Within one rounding step of the output's dtype at 1, or 1e-5 for float32. NaN must match too."""
    tolerance = max(float(jnp.finfo(out.dtype).eps), 1e-5)
    np.testing.assert_allclose(np.asarray(out, np.float64), expected, rtol=0, atol=tolerance)


def ramp(cache, counts, width, *, attend=jax_kv.attend, **options):
    """Appends `counts` tokens, padded to `width` with NaN, with `q = 0` and the position as the value.

    Each output is then the mean of the positions that the token sees. Returns those of each row.
    """
    mask = np.arange(width) < np.asarray(counts)[:, None]
    shape = (*mask.shape, cache.num_kv_heads, cache.head_dim)
    value = np.broadcast_to(
        np.asarray(cache.positions(mask, layer=options.get("layer")))[..., None, None], shape
    ).astype(cache.dtype)
    out, cache = attend(*spoil_padding((0 * value, value, value), mask), cache, mask=mask, **options)
    out = np.asarray(out, np.float64)
    assert not out[~mask].any()
    return [row[:count, 0, 0].tolist() for row, count in zip(out, counts, strict=True)], cache


def layers_of(cache):
    """Each value of `layer=` that the cache takes."""
    return list(range(cache.num_layers)) if cache.num_layers else [None]


def layer_lengths(cache):
    """Each layer's length of each row."""
    return [cache.positions(1, layer=layer)[:, 0].tolist() for layer in layers_of(cache)]


def stored(cache, layer=None):
    """The first number of each stored value of each row."""
    values = np.asarray(cache.read(layer)[1], np.float64)[..., 0, 0]
    return [row[:length].tolist() for row, length in zip(values, np.asarray(cache.lengths), strict=True)]


def counted(cache, counts, first=0, append=jax_kv.KVCache.append, **options):
    """Appends up to 40 tokens to each row, whose values count from `first`."""
    value = np.broadcast_to(np.arange(first, first + 40)[:, None, None], (len(counts), 40, 1, 32)).astype(
        BF16
    )
    return append(cache, value, value, mask=np.arange(40) < np.array(counts)[:, None], **options)


def step_layers(cache, first, real, layers=None, **options):
    """A jitted step of these layers, or of all, whose values count from `first`, column by column."""
    columns = first + np.arange(real.shape[1])
    value = np.broadcast_to(columns[:, None, None], (*real.shape, 1, 32)).astype(BF16)
    for layer in layers or layers_of(cache):
        _, cache = jitted(value, value, value, cache, mask=real, layer=layer, **options)
    return cache
