"""What the tests of saved caches share: ways to fill and compare caches, and the released files."""

import functools
import json
import zlib

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

import jax_kv
from jax_kv import KVCache
from jax_kv.cache import spec_of
from tests.core.helpers import tokens
from tests.saved import make

append = jax.jit(KVCache.append)


def released(name):
    return make.FOLDER / f"v1-{name}.safetensors"


def bits(tree):
    """Each array's type and bytes, which compare equal even for NaN."""
    return [(x.dtype, x.shape, np.asarray(x).tobytes()) for x in jax.tree.leaves(tree)]


def layers_of(cache):
    return range(count) if (count := spec_of(cache).num_layers) else [None]


def visible(cache):
    """The bits of everything that a user can read from the cache."""
    contents = [cache.read(layer) for layer in layers_of(cache)]
    return bits([contents, cache.lengths, cache.overflowed, cache.free_pages])


def inputs(cache, seed, count):
    spec, rng = spec_of(cache), np.random.default_rng(seed)
    query, key, value = tokens(rng, cache.batch_size, count, 2, spec.num_kv_heads, spec.head_dim, cache.dtype)
    return query, key, None if spec.values_in_keys else value[..., : spec.value_dim]


def filled(cache, counts, layer=None, seed=0):
    mask = np.arange(90) < np.array(counts)[:, None]
    return append(cache, *inputs(cache, seed, 90)[1:], mask=mask, layer=layer)


@functools.partial(jax.jit, static_argnames="window")
def step(cache, query, key, value, layer=None, window=8):
    return jax_kv.attend(query, key, value, cache, layer=layer, window=window, implementation="xla")


def options_in(path):
    return json.loads(load_file(path)["options"].tobytes())


# For each layer and row of a released file: the row that its tokens were made for, and their positions.
FIVE = [[(0, range(5)), (1, range(0))]]
RELEASED = dict.fromkeys(["plain", "int8", "fp8", "mla", "sharded"], FIVE) | {
    "ring": [[(0, range(64, 68)), (1, range(3))]],
    "paged": [[(1, range(3)), (0, range(18)), (0, range(20))]],
    "stacked": [[(0, range(5)), (1, range(2))], [(0, range(3)), (1, range(0))]],
}


def assert_holds(cache, name, layers=None):
    layers = layers or RELEASED[name]
    assert cache.lengths.tolist() == [positions.stop for _, positions in layers[-1]]
    for layer, rows in zip(layers_of(cache), layers, strict=True):
        for (row, positions), *found in zip(rows, *map(np.asarray, cache.read(layer)), strict=True):
            pair = make.token_pair(layer or 0, row, positions, make.OPTIONS[name])
            for got, expected in zip(found, pair, strict=True):
                np.testing.assert_array_equal(got[: len(positions)].astype(float), expected)
                assert not got[len(positions) :].any()


def rewrite(source, path, version="1", options=(), crc32=None, **changes):
    """A copy with some changes and right checksums, as a faulty writer would make it."""
    changes["options"] = np.frombuffer(json.dumps(options_in(source) | dict(options)).encode(), np.uint8)
    tensors = {name: x for name, x in (load_file(source) | changes).items() if x is not None}
    crc32 = crc32 or json.dumps({name: zlib.crc32(x.tobytes()) for name, x in tensors.items()})
    tensors["crc32"] = np.frombuffer(crc32.encode(), np.uint8)
    save_file(tensors, path, {"jax_kv_format_version": version})
