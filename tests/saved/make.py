"""How the files were made. `python -m tests.saved.make` adds those that are missing."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import jax_kv
from jax_kv import save_cache

FOLDER = pathlib.Path(__file__).parent
HEADS, DIM = 2, 4


def vectors(stream, positions, dim=DIM, quantize=None):
    """float64 `[positions, HEADS, dim]`, exact in every dtype and in the `quantize` format."""
    position, head, feature = np.ix_(np.asarray(positions, int), range(HEADS), range(dim))
    codes = (5 * stream + 3 * position + 7 * head + position // 15 + feature) % 15 - 7.0
    if quantize:
        codes[..., 0] = {"int8": 127, "fp8": 448}[quantize]
    return codes * 2.0 ** -(position % 3)


def offset_keys(row):
    """Four keys that are exact in int8 once the first key is subtracted, and a fifth that is exact as is."""
    keys = vectors(row, range(5), quantize="int8")
    keys[0] = 0
    keys[:4] += 1000
    return keys


def token_pair(layer, row, positions, options):
    """The keys and values of a row's positions."""
    stream, quantize = 4 * layer + 2 * row, options.get("quantize")
    keys, value_dim = vectors(stream, positions, DIM, quantize), options.get("value_dim", DIM)
    if options.get("values_in_keys"):
        return keys, keys[..., :value_dim]
    return keys, vectors(stream + 1, positions, value_dim, quantize)


def _filled(options, *counts_by_layer):
    cache = jax_kv.KVCache.create(batch_size=2, num_kv_heads=HEADS, head_dim=DIM, **options)
    append = jax.jit(jax_kv.KVCache.append)
    for layer, counts in enumerate(counts_by_layer):
        pairs = [token_pair(layer, row, range(max(counts)), options) for row in range(2)]
        key, value = np.array([key for key, _ in pairs]), np.array([value for _, value in pairs])
        cache = append(
            cache,
            key.astype(cache.dtype),
            None if options.get("values_in_keys") else value.astype(cache.dtype),
            mask=np.arange(max(counts)) < np.array(counts)[:, None],
            layer=layer if options.get("num_layers") else None,
        )
    return cache


OPTIONS = {
    "plain": {"capacity": 8, "dtype": jnp.bfloat16},
    "ring": {"capacity": 6, "dtype": jnp.float16, "ring": True},
    "paged": {"capacity": 32, "dtype": jnp.bfloat16, "page_size": 16, "num_pages": 4},
    "int8": {"capacity": 8, "dtype": jnp.float32, "quantize": "int8", "value_dim": 6},
    "fp8": {"capacity": 8, "dtype": jnp.bfloat16, "quantize": "fp8"},
    "stacked": {"capacity": 8, "dtype": jnp.float32, "num_layers": 2},
    "mla": {"capacity": 8, "dtype": jnp.bfloat16, "value_dim": 2, "values_in_keys": True},
    "sharded": {"capacity": 8, "dtype": jnp.bfloat16},
    "offsets": {"capacity": 8, "dtype": jnp.float32, "quantize": "int8"},
}


def path(name):
    return FOLDER / f"v{2 if name == 'offsets' else 1}-{name}.safetensors"


def sharding():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    return jax.NamedSharding(mesh, jax.P("data", None, "model"))


def make(name):
    options = OPTIONS[name]
    if name == "offsets":
        keys = np.stack([offset_keys(row) for row in range(2)]).astype(np.float32)
        cache = jax_kv.KVCache.create(batch_size=2, num_kv_heads=HEADS, head_dim=DIM, **options)
        return cache.append(keys, keys[..., ::-1], mask=np.arange(5) < np.array([[5], [0]]))
    if name == "ring":
        return _filled(options, (70, 3)).rewind(np.array([2, 0]))
    if name == "paged":
        return _filled(options, (20, 3)).take([1, 0, 0]).rewind(np.array([0, 2, 0]))
    if name == "stacked":
        return _filled(options, (5, 2), (3, 9))  # The second layer refuses the second row.
    return _filled(options | ({"sharding": sharding()} if name == "sharded" else {}), (5, 0))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    for name in OPTIONS:
        if not path(name).exists():
            save_cache(path(name), make(name))
