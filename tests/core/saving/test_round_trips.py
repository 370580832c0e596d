"""A loaded cache goes on as the saved one would, on one device or several."""

import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType
from safetensors.numpy import load_file

from jax_kv import KVCache, load_cache, save_cache
from jax_kv.cache import spec_of, transfer
from tests.core.helpers import counted, poisoned, ramp
from tests.core.saving.helpers import (
    append,
    assert_holds,
    bits,
    filled,
    inputs,
    layers_of,
    options_in,
    released,
    rewrite,
    step,
    visible,
)
from tests.saved import make


@pytest.mark.parametrize(
    "kind",
    [
        {"dtype": jnp.float32},
        {"ring": True, "dtype": jnp.float16, "num_layers": 2},
        {"page_size": 16, "quantize": "int8", "value_dim": 8},
        {"quantize": "fp8", "value_dim": 8, "values_in_keys": True},
    ],
    ids=str,
)
def test_goes_on_as_the_original(path, kind):
    cache = poisoned(4, 40, 2, 20, **kind)
    for layer in layers_of(cache):  # Row 2 is empty, and row 3 overflows unless it is a ring's.
        cache = filled(cache, [33 - 20 * (layer or 0), 38, 0, 90], layer, seed=layer or 0)
    cache = cache.rewind(np.array([0, 3, 0, 30]))
    save_cache(str(path), cache)
    loaded = load_cache(path)
    assert jax.tree.structure(loaded) == jax.tree.structure(cache)
    assert visible(loaded) == visible(cache)
    for layer in layers_of(cache):
        new = inputs(cache, 5, 4)
        (expected, cache), (out, loaded) = (step(each, *new, layer) for each in (cache, loaded))
        assert bits(out) == bits(expected)
        assert np.isfinite(np.asarray(out, np.float32)[:3]).all()
    assert visible(loaded) == visible(cache)


def test_a_ring_that_has_wrapped_goes_on_from_its_length(path):
    save_cache(path, counted(poisoned(capacity=16, ring=True), [40, 3]))
    loaded = load_cache(path)
    assert loaded.lengths.tolist() == [40, 3]
    assert ramp(loaded, [1, 1], 1)[0] == [[np.mean(range(25, 41))], [1.5]]


def test_empty_cache(path):
    save_cache(path, poisoned(page_size=16, quantize="int8"))
    assert load_file(path)["keys"].shape == (0, 1, 32)
    loaded = load_cache(path, page_size=32)
    assert (loaded.lengths.tolist(), loaded.free_pages) == ([0, 0], 8)


def test_a_cache_on_the_host_is_saved(path):
    save_cache(path, jax.device_get(load_cache(released("paged"))))
    assert_holds(load_cache(path), "paged")


@functools.cache
def forks():
    """Unshared, they would need 10 pages of the 7. Their layers differ, so they share more than a prefix."""
    cache = poisoned(4, 64, 1, 8, num_layers=2, page_size=16, num_pages=7)
    cache = filled(filled(cache, [5, 40, 0, 0], 0), [5, 3, 0, 0], 1, seed=1).take([1, 1, 0, 1])
    return filled(cache, [0, 2, 0, 0], 1, seed=2).rewind(np.array([2, 0, 0, 0]))


def test_forks_share_their_pages_again(path):
    cache = forks()
    save_cache(path, cache)
    assert load_file(path)["pages"].tolist() == [0, 1, 2, 3, 1, 2, 4, 0, 1, 2]
    loaded = load_cache(path)
    assert loaded.free_pages == 2
    for layer in (0, 1):
        assert visible(loaded) == visible(cache)
        cache, loaded = (filled(each, [3, 3, 3, 3], layer, seed=3) for each in (cache, loaded))
    assert visible(loaded) == visible(cache)
    assert loaded.overflowed.any(), "the pool was to run out"


def test_many_batches(path, monkeypatch):
    monkeypatch.setattr(transfer, "_BATCH_BYTES", 7 * 2 * 16 * 2)
    save_cache(path, forks())
    assert visible(load_cache(path)) == visible(forks())


def test_sharing_survives_other_page_sizes(path):
    save_cache(path, forks())
    larger = load_cache(path, page_size=32)
    assert (spec_of(larger).num_pages, larger.free_pages) == (4, 0)
    save_cache(path, larger)
    smaller = load_cache(path, page_size=16)
    assert (spec_of(smaller).num_pages, smaller.free_pages) == (8, 2)
    for loaded in (larger, smaller, load_cache(path, page_size=None)):
        assert bits([loaded.read(0), loaded.read(1)]) == bits([forks().read(0), forks().read(1)])


@pytest.mark.parametrize(
    ("axis_type", "split", "kind"),
    [
        (AxisType.Explicit, P("data", None, "model"), {}),
        (AxisType.Auto, P(("model", "data")), {"ring": True, "quantize": "int8"}),
        (AxisType.Explicit, P("data", None, "model"), {"page_size": 16}),
    ],
)
def test_sharded(path, axis_type, split, kind):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[::-1]).reshape(2, 2), ("data", "model"), (axis_type,) * 2)
    sharding, single = NamedSharding(mesh, split), poisoned(4, 40, 2, 20, **kind)
    _, key, value = inputs(single, 0, 30)
    key[..., 1] = -0.0
    save_cache(path, append(single, key, value, mask=np.arange(30) < np.array([[30], [0], [17], [4]])))
    before = {name: x for name, x in load_file(path).items() if name not in ("options", "crc32")}
    save_cache(path, load_cache(path, sharding=sharding))
    assert bits({name: load_file(path)[name] for name in before}) == bits(before)
    loaded = load_cache(path)
    created = KVCache.create(
        batch_size=4, capacity=40, num_kv_heads=2, head_dim=20, sharding=sharding, **kind
    )
    assert jax.tree.structure(loaded) == jax.tree.structure(created)
    for ours, theirs in zip(jax.tree.leaves(loaded), jax.tree.leaves(created), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
    np.testing.assert_array_equal(loaded.read(), load_cache(path, sharding=None).read())


def test_other_devices_take_the_place_of_missing_ones(path):
    sharding = options_in(released("sharded"))["sharding"]
    rewrite(released("sharded"), path, options={"sharding": sharding | {"device_ids": [0, 1, 2048, 2049]}})
    assert spec_of(load_cache(path)).sharding == make.sharding()


def test_too_few_devices(monkeypatch):
    two = jax.devices()[:2]
    monkeypatch.setattr(jax, "devices", lambda: two)
    with pytest.warns(UserWarning, match="mesh of 4 devices.*sharding="):
        cache = load_cache(released("sharded"))
    assert spec_of(cache).sharding is None
    assert_holds(cache, "sharded")


def test_host_memory_follows_the_live_tokens(path):
    cache = filled(KVCache.create(batch_size=2, capacity=2**18, num_kv_heads=1, head_dim=32), [90, 3])
    save_cache(path, cache)
    load_cache(path)
    tracemalloc.start()
    try:
        save_cache(path, cache)
        load_cache(path)
        assert tracemalloc.get_traced_memory()[1] < cache.nbytes / 100
    finally:
        tracemalloc.stop()
    assert path.stat().st_size < 93 * 2 * 32 * 2 + 1000
