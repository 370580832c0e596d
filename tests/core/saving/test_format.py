"""What a file holds, and that the files of each version still open."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jax_kv import KVCache, load_cache, save_cache
from jax_kv.cache import spec_of
from tests.core.helpers import poisoned
from tests.core.saving.helpers import RELEASED, assert_holds, bits, filled, inputs, released, step
from tests.saved import make


def test_file_owes_nothing_to_the_layout(path):
    plain = filled(poisoned(4, 40, 2, 20, dtype=jnp.float32), [33, 38, 0, 7])
    paged = (
        poisoned(4, 40, 2, 20, dtype=jnp.float32, page_size=16).put([3, 2, 1, 0], plain).take([3, 2, 1, 0])
    )
    _, key, value = inputs(plain, 0, 90)
    live = np.arange(90) < np.array([[33], [38], [0], [7]])
    for cache in (plain, paged):
        save_cache(path, cache)
        tensors = load_file(path)
        assert bits([tensors["keys"], tensors["values"]]) == bits([key[live], value[live]])
    assert tensors["pages"].tolist() == list(range(7))


@pytest.mark.parametrize("name", RELEASED)
def test_version_1_opens_and_is_written_again_with_the_same_tensors(path, name):
    cache = load_cache(released(name))
    assert_holds(cache, name)
    assert cache.overflowed.tolist()[:2] == [False, name == "stacked"]
    assert cache.free_pages == (1 if name == "paged" else None)
    options = make.OPTIONS[name] | ({"sharding": make.sharding()} if name == "sharded" else {})
    shape = {"batch_size": cache.batch_size, "num_kv_heads": make.HEADS, "head_dim": make.DIM}
    assert spec_of(cache) == spec_of(jax.eval_shape(lambda: KVCache.create(**shape, **options)))
    save_cache(path, cache)
    if not spec_of(cache).quantize:
        assert path.read_bytes() == released(name).read_bytes()
        return
    old, new = load_file(released(name)), load_file(path)
    assert not new.pop("key_offsets").any()
    del old["crc32"], new["crc32"]
    assert bits(new) == bits(old)


def test_version_2_opens_and_is_written_the_same(path):
    cache, tensors, expected = (
        load_cache(make.path("offsets")),
        load_file(make.path("offsets")),
        make.offset_keys(0),
    )
    np.testing.assert_array_equal(cache.read()[0][0, :5], expected)
    scales = tensors["key_scales"][..., None]
    assert (scales < 0).all((1, 2)).tolist() == [True] * 4 + [False]
    np.testing.assert_array_equal(
        tensors["keys"] * scales + (scales < 0) * tensors["key_offsets"][0, 0], expected
    )
    save_cache(path, cache)
    assert path.read_bytes() == make.path("offsets").read_bytes()


def test_resume_knows_which_layer_refused():
    assert_holds(
        load_cache(released("stacked")).resume(),
        "stacked",
        [[(0, range(5)), (1, range(0))], [(0, range(3)), (1, range(0))]],
    )


def test_a_rewound_ring_knows_what_it_evicted():
    cache = load_cache(released("ring"))
    _, after = step(cache, *inputs(cache, 0, 1), window=6)
    assert after.overflowed.tolist() == [True, False]


def test_quantised_numbers_are_as_the_manual_says():
    for name, dtype in (("int8", np.int8), ("fp8", jnp.float8_e4m3fn)):
        tensors = load_file(released(name))
        keys = tensors["keys"].view(dtype).astype(float) * tensors["key_scales"][..., None]
        np.testing.assert_array_equal(keys, make.vectors(0, range(5), quantize=name))
