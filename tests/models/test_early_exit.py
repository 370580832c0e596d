"""A stacked cache of which only some layers are run, as a draft model does."""

import jax
import numpy as np
from flax import nnx

import jax_kv


def test_a_layer_rotates_by_its_own_length():
    layer = jax_kv.nnx.CachedAttention(16, 2, rope=jax_kv.RoPE(), rngs=nnx.Rngs(0))
    x, cache = jax.random.normal(jax.random.key(0), (1, 4, 16)), layer.init_cache(1, 8, num_layers=2)
    _, cache = layer(x[:, :2], cache, layer=0)
    np.testing.assert_allclose(layer(x[:, 2:], cache, layer=0)[0], layer(x, None)[0][:, 2:], atol=1e-5)
