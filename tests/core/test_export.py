"""`jax.export` serialises a step that takes and returns a cache."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P, export
from jax.sharding import AxisType

import jax_kv

SHAPE = {"batch_size": 2, "capacity": 20, "num_kv_heads": 2, "head_dim": 16}


def step(x, cache, implementation=None):
    values_in_keys = cache.dtype == jnp.float32  # Of the kinds here, only the one in float32 is MLA.
    value = None if values_in_keys else x[..., : cache.value_dim]
    layer = 1 if cache.num_layers else None
    return jax_kv.attend(x, x, value, cache, layer=layer, implementation=implementation)


def chunk(seed, dtype=jnp.bfloat16):
    return np.random.default_rng(seed).normal(size=(2, 3, 2, 16)).astype(dtype)


def restored(function, *args):
    return export.deserialize(export.export(jax.jit(function))(*args).serialize())


def assert_same_steps(call, cache):
    """The second step takes the cache that the first returned."""
    expected, reference = cache, jax.jit(lambda *args: step(*args, "xla"))
    for seed in range(2):
        x = chunk(seed, cache.dtype)
        (out, cache), (wanted, expected) = call(x, cache), reference(x, expected)
        assert jax.tree.structure(cache) == jax.tree.structure(expected)
        np.testing.assert_array_equal(out, wanted)
    assert cache.lengths.tolist() == [6, 6]


@pytest.mark.parametrize(
    "kind",
    [
        {"ring": True, "dtype": jnp.float16, "quantize": "fp8", "value_dim": 8},
        {"page_size": 16, "num_pages": 3, "quantize": "int8", "num_layers": 2},
        {"dtype": jnp.float32, "value_dim": 8, "values_in_keys": True},
    ],
    ids=str,
)
def test_round_trip(kind):
    cache = jax_kv.KVCache.create(**SHAPE, **kind)
    assert_same_steps(restored(step, chunk(0, cache.dtype), cache).call, cache)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_round_trip(axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    cache = jax_kv.KVCache.create(**SHAPE, sharding=NamedSharding(mesh, P("data", None, "model")))
    assert_same_steps(jax.jit(restored(step, chunk(0), cache).call), cache)


def test_a_flattened_cache_exports():
    cache = jax_kv.KVCache.create(**SHAPE)
    leaves, structure = jax.tree.flatten(cache)
    flat = restored(lambda x, leaves: jax.tree.leaves(step(x, structure.unflatten(leaves))), chunk(0), leaves)

    def call(x, cache):
        out, *leaves = flat.call(x, jax.tree.leaves(cache))
        return out, structure.unflatten(leaves)

    assert_same_steps(call, cache)


def test_another_kind_of_cache_is_refused():
    """These two have arrays of the same shapes."""
    ours, other = (jax_kv.KVCache.create(**SHAPE | {"capacity": capacity}) for capacity in (20, 21))
    with pytest.raises(ValueError, match="same pytree structure"):
        restored(step, chunk(0), ours).call(chunk(0), other)


def test_in_a_fresh_process(tmp_path):
    cache = jax_kv.KVCache.create(**SHAPE, page_size=16)
    (path := tmp_path / "step").write_bytes(export.export(jax.jit(step))(chunk(0), cache).serialize())
    script = f"""if True:
        import jax, jax_kv, numpy as np
        jax_kv.KVCache
        step = jax.export.deserialize(bytearray(open({str(path)!r}, "rb").read()))
        cache = jax_kv.KVCache.create(**{SHAPE}, page_size=16)
        out, cache = step.call(np.full((2, 3, 2, 16), 3, cache.dtype), cache)
        print(float(np.min(out)), cache.lengths, cache.free_pages)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3.0 [3 3] 2\n"
