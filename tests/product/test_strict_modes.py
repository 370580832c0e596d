"""`generate`, `stream` and `rollout` with 64-bit types, and with JAX's implicit conversions forbidden."""

import contextlib

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jax_kv
from jax_kv.generation.model import flatten
from jax_kv.generation.runner import Runner
from tests.checkpoints import write_checkpoint
from tests.marks import exhaustive
from tests.product.models import Table, assert_same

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


def by_row(axis_type):
    return {"sharding": NamedSharding(jax.make_mesh((2,), ("data",), axis_types=(axis_type,)), jax.P("data"))}


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(dict, id="plain"),
        exhaustive(lambda: {"ring": True}, id="ring"),
        exhaustive(lambda: {"page_size": 16, "quantize": "int8"}, id="pages"),
        exhaustive(lambda: by_row(AxisType.Auto), id="sharded"),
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


def test_one_cache_may_stand_twice():
    model = Table.counting()
    cache = model.init_cache(2, 64)
    with strict():
        runner = Runner(*flatten(model, cache | {"again": cache["kv"]}))
    assert len({buffer.unsafe_buffer_pointer() for buffer in runner.buffers}) == len(runner.buffers)


@pytest.mark.exhaustive
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_loaded_model_on_a_mesh(tmp_path, axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type,) * 2)
    model = jax_kv.load_model(write_checkpoint(tmp_path, num_hidden_layers=1), mesh=mesh)
    options = every_option(model.vocab_size)
    with strict():
        result, out = jax_kv.generate(model, PROMPTS, **options), jax_kv.rollout(model, PROMPTS, **options)
    assert_same(out, result)


@pytest.mark.exhaustive
def test_a_hunt_for_nans_finds_none():
    with jax.disable_jit(), jax.debug_nans(True):
        out = jax_kv.rollout(Table.counting(), np.array(PROMPTS), max_new_tokens=1, repetition_penalty=1.1)
    assert out.tokens.tolist() == [[2], [6]]
