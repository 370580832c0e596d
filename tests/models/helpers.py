"""What the tests of the layers and of the decoder share."""

import jax
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh

import jax_kv

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 12), dtype=np.int32)
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit

step = jax.jit(lambda model, tokens, cache, **options: model(tokens, cache, **options))


def assert_close(actual, expected, atol=2e-5):
    np.testing.assert_allclose(actual, expected, atol=atol, equal_nan=False)


def make_mesh(types=AUTO, **sizes):
    shape = tuple(sizes.values())
    devices = np.reshape(jax.devices("cpu")[: np.prod(shape)], shape)
    return Mesh(
        devices, tuple(sizes), axis_types=types if isinstance(types, tuple) else (types,) * len(sizes)
    )


def make_layer(**options):
    return jax_kv.nnx.CachedAttention(16, 4, rngs=nnx.Rngs(0), **options)


def shake(params):
    """Biases start at 0 and scales at 1, which would hide a mistake in either."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: np.asarray(x) + rng.normal(0, 0.2, x.shape).astype(x.dtype), params)


def zeros(key, shape, dtype):
    return np.zeros(shape, dtype)


def make_shaken_layer(**options):
    """With parameters from NumPy, which spares compiling JAX's generator for each shape."""
    return shake(make_layer(kernel_init=zeros, bias_init=zeros, **options))


class Wrapper(nnx.Module):
    """A user's module around an attention or a block. It knows only the options that the manual lists."""

    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x, cache, **options):
        forms = {"mask", "chunk_mask", "segment_ids", "cu_seqlens"}
        assert options.keys() - forms == {"layer", "causal", "batch_invariant"}
        return self.inner(x, cache, **options)
