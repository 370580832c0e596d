"""Ring, paged, quantised and sharded caches through `generate`."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jax_kv
from tests.checkpoints import write_checkpoint
from tests.marks import exhaustive
from tests.product.models import Table, assert_follows_model, listed, random_prompts, scanned, stored_tokens

PROMPTS = random_prompts(2, 11)


def generate(model, capacity, max_new_tokens=20, **options):
    cache = model.init_cache(2, capacity, **options)
    return jax_kv.generate(model, PROMPTS, max_new_tokens=max_new_tokens, cache=cache)


def test_a_ring_runs_past_its_capacity_as_a_window():
    assert_follows_model(scanned(window=8), PROMPTS, generate(scanned(), 8, ring=True))


def test_a_ring_goes_on_after_a_break():
    model = scanned()
    steps = jax_kv.stream(model, PROMPTS, max_new_tokens=20, cache=model.init_cache(2, 8, ring=True))
    last = [[token] for token in [next(steps) for _ in range(9)][-1].tokens]
    rest = jax_kv.generate(model, last, max_new_tokens=11, cache=steps.result().cache.rewind(1))
    assert rest.tokens == [row[9:] for row in generate(model, 8, ring=True).tokens]


def test_a_ring_that_was_rewound_too_far_takes_nothing_in_that_row():
    cache = generate(scanned(), 8, ring=True).cache.rewind(np.int32([3, 0]))
    result = jax_kv.generate(scanned(), [[1], [1]], max_new_tokens=2, cache=cache)
    assert result.finish_reasons == ["evicted", "length"]
    assert result.cache.lengths.tolist() == [19, 34]


@pytest.mark.exhaustive
def test_paged():
    assert_follows_model(scanned(), PROMPTS, generate(scanned(), 64, page_size=16))


@pytest.mark.exhaustive
def test_quantised():
    assert_follows_model(
        scanned(), PROMPTS, generate(scanned(), 64, quantize="int8"), greedy=False, atol=0.05
    )


def test_a_pool_that_runs_out_ends_only_the_rows_that_need_a_page():
    model = Table.counting()
    cache = model.init_cache(2, 64, page_size=16, num_pages=3)
    steps = jax_kv.stream(model, [[1], list(range(10))], max_new_tokens=20, cache=cache)
    streamed = [step.tokens for step in steps]
    result = steps.result()
    assert steps.result().tokens == result.tokens  # Asking again must not consume the first answer's cache.
    assert result.finish_reasons == ["cache_full", "length"]
    assert result.tokens == [list(range(2, 17)), list(range(10, 30))]
    assert streamed[14:16] == [[16, 24], [None, 25]]
    assert stored_tokens(result.cache) == [list(range(1, 17)), list(range(30))]

    freed = {"kv": result.cache["kv"].reset(np.array([False, True]))}
    result = jax_kv.generate(model, [[17], [1]], max_new_tokens=2, cache=freed)
    assert stored_tokens(result.cache) == [list(range(1, 20)), [1, 2, 3]]


@pytest.mark.parametrize("size", [1, 15, 16, exhaustive(17)])
def test_a_pool_runs_out_at_the_right_token(size):
    model = Table.counting()
    cache = model.init_cache(2, 64, page_size=16, num_pages=6)
    steps = jax_kv.stream(model, [[0] * size] * 2, max_new_tokens=64 - size, cache=cache)
    assert len(list(steps)) == 48 - size
    assert steps.result().finish_reasons == ["cache_full"] * 2


def test_a_fork_that_finds_no_page_to_copy_to_takes_nothing():
    model = Table.counting()
    cache = model.init_cache(2, 64, page_size=16, num_pages=3)
    cache = jax_kv.generate(model, [[1] * 15, [1]], max_new_tokens=0, cache=cache).cache
    forks = {"kv": cache["kv"].take(np.array([0, 0]))}
    result = jax_kv.generate(model, [[1, 2], [5, 6]], max_new_tokens=1, cache=forks)
    assert result.finish_reasons == ["length", "cache_full"]
    assert stored_tokens(result.cache) == [[1] * 16 + [2, 3], [1] * 15]


@pytest.mark.exhaustive
def test_layers_of_different_kinds_stay_level_when_one_runs_out():
    model = listed()
    cache = [model.init_cache(2, 64)[0], model.init_cache(2, 64, page_size=16, num_pages=2)[1]]
    result = jax_kv.generate(model, PROMPTS, max_new_tokens=9, cache=cache)
    assert result.finish_reasons == ["length", "cache_full"]
    assert [part.lengths.tolist() for part in result.cache] == [[11, 16], [11, 16]]
    assert_follows_model(model, PROMPTS, result)


def test_a_cache_split_by_row_stays_so():
    model, mesh = Table.counting(), jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,))
    cache = model.init_cache(2, 64, sharding=NamedSharding(mesh, jax.P("data")))
    result = jax_kv.generate(model, [[1], [7]], max_new_tokens=2, cache=cache)
    assert result.tokens == [[2, 3], [8, 9]]
    keys = max(jax.tree.leaves(result.cache), key=lambda leaf: leaf.size)
    assert keys.addressable_shards[0].data.size == keys.size // 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded(tmp_path, axis_type):
    folder = write_checkpoint(tmp_path)
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type,) * 2)
    options = {"max_new_tokens": 8, "temperature": 0.8, "top_k": 9, "top_p": 0.9, "key": jax.random.key(0)}
    expected = jax_kv.generate(jax_kv.load_model(folder), PROMPTS, **options)
    result = jax_kv.generate(jax_kv.load_model(folder, mesh=mesh), PROMPTS, **options)
    assert result.tokens == expected.tokens
    np.testing.assert_allclose(np.concatenate(result.logprobs), np.concatenate(expected.logprobs), atol=1e-4)
    keys = max(jax.tree.leaves(result.cache), key=lambda leaf: leaf.size)
    assert keys.addressable_shards[0].data.size == keys.size // 4
