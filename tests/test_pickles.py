"""A pickle names each class by its module, so the names that a release wrote must go on loading."""

import copy
import dataclasses
import io
import pickle

import jax
import numpy as np
import pytest
from flax import nnx

import jax_kv
from tests.checkpoints import NAMES, random_tensors, write_checkpoint
from tests.core.helpers import poisoned, ramp
from tests.core.pair import assert_pool_is_sound

# What pickles of release 0.1.0's caches, layers and RoPE refer to, with the fields that they restore.
RELEASED = {
    "cache.kv_cache.KVCache": "_state _spec",
    "cache.state.State": "storage metadata",
    "cache.state.Ledger": "lengths overflowed oldest pool",
    "cache.pages.Pool": "table references free free_count",
    "formats.Encoded": "data scales",
    "layer.Attention": "in_features num_heads num_kv_heads head_dim rope scale window softcap implementation",
    "rope.RoPE": "theta rotary_dim interleaved scaling",
    "rope.LinearScaling": "factor",
    "rope.Llama3Scaling": "factor original_length low_freq_factor high_freq_factor",
    "rope.YaRNScaling": "factor original_length beta_fast beta_slow attention_factor truncate",
}


def find(path):
    return pickle.Unpickler(io.BytesIO()).find_class(*f"jax_kv.{path}".rsplit(".", 1))


def test_the_product_that_an_nnx_layer_holds_is_found():
    assert find("layer.dot_general") is jax_kv.nnx.CachedAttention(8, 2, rngs=nnx.Rngs(0)).out.dot_general


def test_released_layers_run_without_the_attributes_that_came_later():
    x, key = np.random.default_rng(0).normal(size=(1, 3, 8)).astype(np.float32), jax.random.key(0)

    def results(layer, twin):
        variables = twin.init(key, x, None)
        return layer(x, layer.init_cache(1, 4))[0], twin.apply(variables, x, twin.init_cache(1, 4))[0]

    layer, twin = jax_kv.nnx.CachedAttention(8, 2, rngs=nnx.Rngs(0)), jax_kv.linen.CachedAttention(8, 2)
    expected = results(*reopened((layer, twin)))
    for name in vars(layer._attention).keys() - RELEASED["layer.Attention"].split():
        del vars(layer._attention)[name]
    for name in ("value_dim", "out_features", "precision", "kernel_init", "out_kernel_init", "bias_init"):
        del vars(twin)[name]
    np.testing.assert_array_equal(results(*reopened((layer, twin))), expected)


@pytest.mark.parametrize("tied", [False, True])
def test_a_released_model_opens(tmp_path, tied):
    model = jax_kv.load_model(write_checkpoint(tmp_path, tie_word_embeddings=tied))
    tensors = random_tensors(tie_word_embeddings=tied)
    linear, norm, block, weights = (
        find(f"models.weights.{name}") for name in ("Linear", "Norm", "Block", "Weights")
    )

    def part(name):
        array = jax.device_put(tensors[f"{name}.weight"])
        return norm(scale=array, bias=None) if array.ndim == 1 else linear(kernel=array, bias=None)

    def layer(n):
        return block(
            **{path.split("/")[-1]: part(f"model.layers.{n}.{name}") for path, name in NAMES.items()}
        )

    config = copy.copy(model._setup.config)
    vars(config)["attention"] = dataclasses.replace(config.attention, rope=vars(config).pop("ropes")[0])
    tree = weights(
        embedding=part("model.embed_tokens").kernel,
        blocks=(layer(0), layer(1)),
        final_norm=part("model.norm"),
        head=None if tied else part("lm_head"),
    )
    old = object.__new__(find("models.decoder.Decoder"))
    vars(old).update(
        _config=config, _placement=model._setup.placement, _weights=nnx.Param(tree), stop_tokens=(2,)
    )
    for opened in (reopened(old), reopened(model)):
        jax.tree.map(np.testing.assert_array_equal, opened, model)  # It compares the structures too.


@pytest.mark.parametrize(("path", "fields"), RELEASED.items())
def test_a_released_class_is_found_with_its_fields(path, fields):
    found = find(path)
    names = found._fields if issubclass(found, tuple) else [field.name for field in dataclasses.fields(found)]
    assert list(names[: len(fields.split())]) == fields.split()


def released(*layers):
    """Stacks paged caches as release 0.1.0 did: with a pool for each layer, and no key offsets."""
    states = [layer._state for layer in layers]
    stored = jax.tree.map(lambda *planes: np.concatenate(planes, 1), *(state.storage for state in states))
    rows = jax.tree.map(
        lambda *x: np.concatenate(x), *(state.metadata._replace(pool=None) for state in states)
    )
    pools = jax.tree.map(lambda *x: np.stack(x), *(state.metadata.pool for state in states))
    spec = dataclasses.replace(layers[0]._spec, num_layers=len(layers) if len(layers) > 1 else None)
    state = states[0]._replace(storage=stored, metadata=rows._replace(pool=pools), key_offsets=None)
    return jax_kv.KVCache(jax.device_put(state), spec)


def reopened(cache):
    return pickle.loads(pickle.dumps(cache))


def filled(counts, **options):
    return ramp(poisoned(page_size=16, num_pages=4, **options), counts, 40)[1]


def assert_holds(cache, layers):
    assert_pool_is_sound(cache)
    for index, layer in enumerate(layers):
        got = cache.read(index if len(layers) > 1 else None)
        np.testing.assert_array_equal(np.asarray(got, float), np.asarray(layer.read(), float))


@pytest.mark.parametrize("num_layers", [1, 2])
def test_released_layers_that_ran_in_step_keep_their_pool(num_layers):
    layers = [filled([20, 3]).take([0, 0])] * num_layers
    cache = reopened(released(*layers))
    assert_holds(cache, layers)
    jax.tree.map(np.testing.assert_array_equal, cache._state.metadata.pool, layers[0]._state.metadata.pool)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_released_layers_that_ran_apart_get_new_pages(quantize):
    layers = [filled([40, 0], quantize=quantize).take([0, 0]), filled([20, 3], quantize=quantize)]
    cache = reopened(released(*layers))
    assert_holds(cache, layers)
    assert (cache._spec.num_pages, cache.free_pages) == (5, 0)  # Only the third page is still shared.
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(cache))
    outs, _ = ramp(cache, [1, 1], 40, layer=1)
    np.testing.assert_allclose(outs, [[10], [1.5]], rtol=0.01)


def test_a_released_stack_of_caches_opens():
    members = [[filled([20, 3])] * 2, [filled([40, 0]).take([0, 0]), filled([20, 3])]]
    stack = reopened(jax.tree.map(lambda *x: np.stack(x), *(released(*layers) for layers in members)))
    for nth, layers in enumerate(members):
        assert_holds(jax.tree.map(lambda array, nth=nth: array[nth], stack), layers)


def test_a_released_abstract_cache_opens():
    cache = released(filled([20, 3]), filled([20, 3]))
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), cache)
    assert jax.tree.map(np.shape, reopened(shapes)._state) == jax.tree.map(np.shape, reopened(cache)._state)


@pytest.mark.parametrize("duplicate", [reopened, copy.copy, copy.deepcopy])
@pytest.mark.parametrize("options", [{}, {"page_size": 16}, {"page_size": 16, "num_layers": 2}], ids=str)
def test_a_cache_is_duplicated_as_it_is(duplicate, options):
    cache = jax_kv.KVCache.create(batch_size=2, capacity=100, num_kv_heads=1, head_dim=32, **options)
    jax.tree.map(np.testing.assert_array_equal, duplicate(cache), cache)
    stack = jax.tree.map(lambda array: np.stack([array] * 2), cache)
    jax.tree.map(np.testing.assert_array_equal, duplicate(stack), stack)
    shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), cache)
    for other in (shapes, jax.tree.map(lambda _: None, cache)):
        assert duplicate(other)._state == other._state
