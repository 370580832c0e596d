"""`generate`, `stream` and `rollout` on meshes, with 64-bit types and no implicit conversions."""

import contextlib

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jax_kv
from tests.checkpoints import write_checkpoint
from tests.marks import exhaustive
from tests.product.models import Table, assert_follows_model, assert_same, listed, padded, random_prompts

PROMPTS = [[1], [5]]


@contextlib.contextmanager
def strict():
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.transfer_guard("disallow"),
    ):
        yield


def scale(factors, by, logits, tokens, step):
    return logits * factors * by


def every_option(vocab_size):
    return {
        "max_new_tokens": 3,
        "temperature": [0.1, 0],
        "top_k": np.array([3, 4]),
        "top_p": 0.9,
        "key": jax.random.split(jax.random.PRNGKey(0)),
        "repetition_penalty": 1.1,
        "logits_fn": jax.tree_util.Partial(scale, np.ones((1, vocab_size), np.float32), 2.0),
        "stop_tokens": jax.numpy.array([6]),
    }


def count_shards(cache):
    keys = max(jax.tree.leaves(cache), key=lambda leaf: leaf.size)
    return keys.size // keys.addressable_shards[0].data.size


def by_row(axis_type):
    return {"sharding": NamedSharding(jax.make_mesh((2,), ("data",), axis_types=(axis_type,)), jax.P("data"))}


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(dict, id="plain"),
        exhaustive(lambda: {"page_size": 16, "quantize": "int8"}, id="pages"),
        exhaustive(lambda: {"ring": True} | by_row(AxisType.Auto), id="sharded ring"),
    ],
)
def test_every_option_with_a_passed_cache(kind):
    model, options = jax.device_get(Table.counting()), every_option(61)
    with strict():
        steps = jax_kv.stream(model, PROMPTS, cache=model.init_cache(2, 64, **kind()), **options)
        first = next(steps)
        result = jax_kv.generate(model, PROMPTS, cache=steps.result().cache, history=[[1], [5]], **options)
        out = jax_kv.rollout(model, PROMPTS, cache=result.cache, history=[[1], [5]], **options)
    assert (first.tokens, result.tokens) == ([2, 6], [[2, 3, 4], [6]])
    assert_same(out, result)
    assert out.cache["kv"].lengths.tolist() == [10, 6]


def test_a_step_that_raised_is_taken_back_in_a_default_cache():
    model = Table(Table.counting().logits.at[3].set(np.nan))
    with strict():
        steps = jax_kv.stream(model, PROMPTS, max_new_tokens=3)
        with pytest.raises(FloatingPointError, match="token 2 of rows"):
            list(steps)
        result = steps.result()
    assert (result.tokens, result.cache["kv"].lengths.tolist()) == ([[2, 3], [6, 7]], [3, 3])


def test_one_cache_may_stand_for_every_layer():
    model, prompts = listed(), random_prompts(2, 11)
    cache = model.init_cache(2, 64)[:1] * 2
    with jax.transfer_guard("disallow"):
        result = jax_kv.generate(model, prompts, max_new_tokens=5, cache=cache)
    assert_follows_model(model, prompts, result)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_model_that_knows_no_mesh_keeps_a_cache_split_by_row(axis_type):
    model = Table.counting()
    options = {"max_new_tokens": 4, "temperature": 2.0, "key": jax.random.key(0)}
    run = jax_kv.generate if axis_type == AxisType.Auto else jax_kv.rollout
    out = run(model, PROMPTS, cache=model.init_cache(2, 64, **by_row(axis_type)), **options)
    expected = jax_kv.generate(model, PROMPTS, **options)
    assert np.asarray(out.tokens).tolist() == expected.tokens
    np.testing.assert_allclose(out.logprobs, expected.logprobs, atol=1e-5)
    assert count_shards(out.cache) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_loaded_model_on_a_mesh(tmp_path, axis_type):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1)
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type,) * 2)
    model, whole = jax_kv.load_model(folder, mesh=mesh), jax_kv.load_model(folder)
    options = every_option(model.vocab_size) | {"temperature": [2.0, 0], "repetition_penalty": [1, 9]}
    with strict():
        expected = jax_kv.generate(whole, PROMPTS, **options)
        result = jax_kv.generate(model, PROMPTS, **options)
        outs = [jax_kv.rollout(model, PROMPTS, **options)]
    if axis_type == AxisType.Explicit:  # The caller splits the rows, of prompts that take two chunks.

        @jax.jit
        def run(model, key, tokens, mask):
            return jax_kv.rollout(model, tokens, mask=mask, **options | {"key": key, "stop_tokens": [6]})

        arguments = options["key"], *padded(PROMPTS, 600)
        outs.append(run(model, *jax.device_put(arguments, NamedSharding(mesh, jax.P("data")))))
    assert result.tokens == expected.tokens
    np.testing.assert_allclose(np.concatenate(result.logprobs), np.concatenate(expected.logprobs), atol=1e-4)
    for out in outs:
        assert_same(out, expected)
    assert {count_shards(each.cache) for each in (result, *outs)} == {4}


@pytest.mark.exhaustive
def test_a_hunt_for_nans_finds_none():
    with jax.disable_jit(), jax.debug_nans(True):
        out = jax_kv.rollout(Table.counting(), np.array(PROMPTS), max_new_tokens=1, repetition_penalty=1.1)
    assert out.tokens.tolist() == [[2], [6]]
