"""Rings, pages and recurrent states through `generate` and `rollout`."""

import numpy as np
import pytest
from flax import struct

import jax_kv
from tests.checkpoints import write_checkpoint
from tests.marks import exhaustive
from tests.product.models import (
    Recurrent,
    Table,
    assert_follows_model,
    last_real,
    listed,
    padded,
    random_prompts,
    rows,
    scanned,
    stored_tokens,
)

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


def by_generate(model, prompts, **options):
    return jax_kv.generate(model, prompts, **options).cache


def by_rollout(model, prompts, **options):
    tokens, mask = padded(prompts)
    return jax_kv.rollout(model, tokens, mask=mask, **options).cache


def test_other_leaves_have_read_just_the_tokens_that_the_cache_holds():
    model = Recurrent.counting()
    cache = model.init_cache(2, 64, page_size=16, num_pages=3)
    cache = by_generate(model, [[1], list(range(10))], max_new_tokens=20, cache=cache)
    assert stored_tokens(cache) == [list(range(1, 17)), list(range(30))]
    assert cache["sums"].tolist() == [[sum(range(17)), sum(range(30))]] * 2


@pytest.mark.parametrize("run", [by_generate, exhaustive(by_rollout)])
def test_other_leaves_forget_the_first_chunks_of_a_prompt_that_is_refused(run):
    model = Recurrent.counting()
    cache = model.init_cache(2, 544, page_size=16, num_pages=34)
    cache = by_generate(model, [[1] * 15, [1] * 15], max_new_tokens=0, cache=cache)
    forks = cache | {"kv": cache["kv"].take(np.array([0, 0]))}  # A copy of their page is one page too many.
    cache = run(model, [[2] * 529, [3]], max_new_tokens=0, cache=forks)
    texts = stored_tokens(cache)
    assert [1] * 15 in texts
    assert cache["sums"].tolist() == [list(map(sum, texts))] * 2


@pytest.mark.parametrize("run", [by_generate, by_rollout])
def test_a_leaf_with_no_axis_of_rows_is_refused(run):
    model = Recurrent.counting()
    cache = model.init_cache(2, 64) | {"steps": np.zeros(2)}
    with pytest.raises(ValueError, match=r"cache\['steps'\] has shape \[2\].*init_cache .* 2 rows"):
        run(model, PROMPTS, max_new_tokens=1, cache=cache)


@struct.dataclass
class IdleLastLayer(Table):
    def __call__(self, tokens, cache, *, mask=None, last_only=False):
        x = np.ones((1, 1, 1, 8), np.float32) * tokens[..., None, None]
        return last_real(self.logits[tokens], mask), {"kv": cache["kv"].append(x, x, mask=mask, layer=0)}


@pytest.mark.parametrize("run", [by_generate, by_rollout])
def test_a_second_turn_goes_on_when_the_last_layer_stores_nothing(run):
    model = IdleLastLayer(Table.counting().logits)
    cache = by_generate(model, [[3, 4]], max_new_tokens=0, cache=model.init_cache(1, 32, num_layers=2))
    cache = run(model, [[2]], max_new_tokens=2, cache=cache)
    assert cache["kv"].read(0)[1][0, :6, 0, 0].tolist() == [3, 4, 2, 3, 4, 0]


def mistral(folder, **settings):
    settings = {"sliding_window": 4, "max_position_embeddings": 16, "num_hidden_layers": 1} | settings
    return jax_kv.load_model(write_checkpoint(folder, model_type="mistral", **settings))


def test_a_ring_that_holds_every_window_runs_past_the_context(tmp_path):
    model = mistral(tmp_path / "short")
    options = {"max_new_tokens": 12, "stop_tokens": ()}
    result = jax_kv.generate(model, PROMPTS, cache=model.init_cache(2, 4, ring=True), **options)
    assert result.cache.lengths.tolist() == [14, 23]
    assert_follows_model(mistral(tmp_path / "long", max_position_embeddings=128), PROMPTS, result)
    tokens, mask = padded(PROMPTS)
    out = jax_kv.rollout(model, tokens, mask=mask, cache=model.init_cache(2, 4, ring=True), **options)
    assert rows(out.tokens, out.lengths) == result.tokens


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"sliding_window": 5}, {"ring": True}),
        ({"sliding_window": None}, {"ring": True}),
        ({"rope_scaling": {"rope_type": "longrope", "short_factor": [1] * 4}}, {"ring": True}),
        ({}, {}),
    ],
    ids=["wider window", "no window", "RoPE that changes past the context", "no ring"],
)
def test_any_other_cache_ends_at_the_context(tmp_path, settings, kind):
    model = mistral(tmp_path, **settings)
    for run in (by_generate, by_rollout):
        with pytest.raises(ValueError, match="context is 16"):
            run(model, PROMPTS, max_new_tokens=12, cache=model.init_cache(2, 4, **kind))
