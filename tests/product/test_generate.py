import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jax_kv
from tests.product.models import (
    VOCAB,
    Careless,
    Table,
    assert_follows_model,
    compilations,
    listed,
    random_prompts,
    scanned,
    stored_tokens,
)

PROMPTS = random_prompts(2, 11)


@pytest.mark.parametrize("make", [listed, scanned], ids=["list of caches", "scanned layers"])
def test_a_ragged_batch_follows_the_model(make):
    result = jax_kv.generate(make(), PROMPTS, max_new_tokens=12)
    assert [len(row) for row in result.tokens] == [12, 12]
    assert result.finish_reasons == ["length", "length"]
    assert_follows_model(make(), PROMPTS, result)


def test_long_prompts_are_read_in_chunks_of_one_width():
    widths = []

    class Watched(type(scanned())):
        def __call__(self, tokens, cache, **options):
            widths.append((tokens.shape[1], options.get("last_only")))
            return super().__call__(tokens, cache, **options)

    prompts = random_prompts(1100, 3)
    result = jax_kv.generate(Watched(), prompts, max_new_tokens=4)
    assert sorted(widths) == [(1, True), (512, True)]
    assert_follows_model(scanned(), prompts, result)


def test_each_row_stops_on_its_own_and_a_stop_id_in_a_prompt_counts():
    result = jax_kv.generate(Table.counting(), [[0, 9, 7], [20, 0]], max_new_tokens=4, stop_tokens=[9, 30])
    assert result.tokens == [[8, 9], [1, 2, 3, 4]]
    assert result.finish_reasons == ["stop", "length"]
    assert stored_tokens(result.cache) == [[0, 9, 7, 8, 9], [20, 0, 1, 2, 3, 4]]


def test_a_stop_token_in_the_last_place_is_a_stop():
    result = jax_kv.generate(Table.counting(), [[7], [1]], max_new_tokens=2, stop_tokens={9})
    assert result.finish_reasons == ["stop", "length"]


def test_the_models_stop_tokens_apply_unless_others_are_given():
    @struct.dataclass
    class Stopping(Table):
        stop_tokens = (3, 50_000)

    def tokens(**options):
        return jax_kv.generate(Stopping.counting(), [[1], [1]], max_new_tokens=4, **options).tokens[0]

    assert tokens() == [2, 3]
    assert tokens(stop_tokens=[4]) == [2, 3, 4]
    assert tokens(stop_tokens=()) == [2, 3, 4, 5]


def test_a_seed_reproduces_and_another_differs():
    def sample(seed):
        return jax_kv.generate(
            scanned(), PROMPTS, max_new_tokens=12, temperature=0.9, key=jax.random.key(seed)
        )

    first = sample(0)
    assert sample(0).tokens == first.tokens != sample(1).tokens
    assert_follows_model(scanned(), PROMPTS, first, greedy=False)


def test_rows_with_one_prompt_draw_differently():
    result = jax_kv.generate(scanned(), [[5, 6]] * 2, max_new_tokens=12, temperature=1, key=jax.random.key(0))
    assert result.tokens[0] != result.tokens[1]


def test_a_second_turn_passes_only_what_is_new():
    model, more = scanned(), random_prompts(5, 1, seed=1)
    first = jax_kv.generate(model, PROMPTS, max_new_tokens=3, cache=model.init_cache(2, 64))
    second = jax_kv.generate(model, more, max_new_tokens=6, cache=first.cache)
    assert_follows_model(
        model, [a + b + c for a, b, c in zip(PROMPTS, first.tokens, more, strict=True)], second
    )


def test_going_on_with_nothing_new():
    whole = jax_kv.generate(scanned(), PROMPTS, max_new_tokens=9)
    first = jax_kv.generate(scanned(), PROMPTS, max_new_tokens=4)
    last = [row[-1:] for row in first.tokens]
    rest = jax_kv.generate(scanned(), last, max_new_tokens=5, cache=first.cache.rewind(1))
    assert rest.tokens == [row[4:] for row in whole.tokens]


def test_a_budget_of_zero_only_reads_the_prompts():
    result = jax_kv.generate(Table.counting(), PROMPTS, max_new_tokens=0)
    assert (result.tokens, result.finish_reasons) == ([[], []], ["length", "length"])
    assert stored_tokens(result.cache) == PROMPTS


def test_a_request_may_fill_the_cache_exactly_though_its_padding_would_not_fit():
    model = Table.counting()
    result = jax_kv.generate(model, [[1, 2, 3], [9]], max_new_tokens=2, cache=model.init_cache(2, 5))
    assert stored_tokens(result.cache) == [[1, 2, 3, 4, 5], [9, 10, 11]]


def test_prompts_may_be_arrays_or_tuples():
    for prompts in (np.uint8([[1, 2], [5, 6]]), jnp.array([[1, 2], [5, 6]]), ((1, 2), range(5, 7))):
        assert jax_kv.generate(Table.counting(), prompts, max_new_tokens=1).tokens == [[3], [7]]


def test_the_cache_is_donated_and_says_so_when_passed_again():
    cache = scanned().init_cache(2, 64)
    jax_kv.generate(scanned(), PROMPTS, max_new_tokens=1, cache=cache)
    assert max(jax.tree.leaves(cache), key=lambda leaf: leaf.size).is_deleted()
    with pytest.raises(ValueError, match=r"consumed by an earlier call.*result\.cache"):
        jax_kv.generate(scanned(), PROMPTS, max_new_tokens=1, cache=cache)


def test_a_model_may_have_numpy_weights_and_leaves_that_are_not_arrays():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Loose:
        table: Table
        transform: object
        init_cache = Table.init_cache

        def __call__(self, tokens, cache, **options):
            logits, cache = self.table(tokens, cache, **options)
            return self.transform(logits), cache

    model = Loose(jax.device_get(Table.counting()), lambda logits: jnp.roll(logits, 1, axis=-1))
    assert jax_kv.generate(model, [[1], [2]], max_new_tokens=2).tokens == [[3, 5], [4, 6]]


def test_nan_logits_are_an_error_only_in_a_running_row():
    model = Table(Table.counting().logits.at[4, VOCAB - 1].set(jnp.nan))
    steps = jax_kv.stream(model, [[10], [2]], max_new_tokens=5)
    with pytest.raises(FloatingPointError, match=r"NaN .* token 2 of rows \[1\]"):
        list(steps)
    assert steps.result().tokens == [[11, 12], [3, 4]]
    assert stored_tokens(steps.result().cache) == [[10, 11, 12], [2, 3, 4]]
    assert jax_kv.generate(model, [[10], [2]], max_new_tokens=3, stop_tokens=[4]).tokens == [
        [11, 12, 13],
        [3, 4],
    ]


def test_stream_gives_the_same_tokens_and_none_for_finished_rows():
    options = {"max_new_tokens": 8, "temperature": 1.0, "top_k": 20, "key": jax.random.key(3)}
    stop = jax_kv.generate(scanned(), PROMPTS, **options).tokens[0][2]
    result = jax_kv.generate(scanned(), PROMPTS, stop_tokens=[stop], **options)
    steps = list(jax_kv.stream(scanned(), PROMPTS, stop_tokens=[stop], **options))
    assert len(result.tokens[0]) < len(result.tokens[1]) == len(steps)
    for row in range(2):
        padding = [None] * (len(steps) - len(result.tokens[row]))
        assert [step.tokens[row] for step in steps] == result.tokens[row] + padding
        assert [step.logprobs[row] for step in steps] == result.logprobs[row] + padding


@pytest.mark.parametrize("taken", [0, 1, 3])
def test_the_result_after_a_break_holds_just_the_steps_taken(taken):
    steps = jax_kv.stream(Table.counting(), [[1], [20]], max_new_tokens=9, stop_tokens=[22])
    for _ in range(taken):
        next(steps)
    early = steps.result()
    assert early.tokens == [[2, 3, 4][:taken], [21, 22][:taken]]
    assert early.finish_reasons == ["interrupted", "stop" if taken == 3 else "interrupted"]
    assert stored_tokens(early.cache) == [[1, *early.tokens[0]], [20, *early.tokens[1]]]
    assert len(list(steps)) == 9 - taken
    assert len(early.tokens[0]) == taken
    assert steps.result().tokens[0] == list(range(2, 11))


def test_similar_requests_compile_nothing_new():
    def run(model, size, budget, **options):
        return jax_kv.generate(model, random_prompts(size, 3), max_new_tokens=budget, **options)

    other, key = scanned(seed=1), jax.random.key(1)
    committed = jax.device_put(other, jax.devices()[0])
    for method in ({}, {"temperature": 1}, {"temperature": 1, "top_k": 40}):
        run(scanned(), 5, 8, key=key, **method)
    with compilations() as compiled:
        run(scanned(), 6, 9, stop_tokens=[1, 2, 3])
        run(scanned(), 7, 40, temperature=0.5, key=key)
        run(committed, 7, 9, temperature=2, top_k=5, top_p=0.5, key=key)
        result = run(other, 7, 9)
        run(other, 5, 8, cache=result.cache)
        assert compiled == []
        jax.jit(lambda: 1)()
        assert len(compiled) == 1
    assert_follows_model(other, random_prompts(7, 3), result)


def test_the_model_is_flattened_once_however_many_tokens_follow():
    walks = []

    @jax.tree_util.register_pytree_node_class
    class Counted(Table):
        def tree_flatten(self):
            walks.append(None)
            return [self.logits], None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            return cls(*leaves)

    jax_kv.generate(Counted.counting(), [[1], [2]], max_new_tokens=9)
    assert len(walks) == 1


def test_a_model_that_drops_the_mask_is_caught():
    with pytest.raises(ValueError, match=r"holds \[16, 16\] tokens; expected \[3, 1\].*must pass mask"):
        jax_kv.generate(Careless.counting(), [[3, 4, 5], [6]], max_new_tokens=4)
