"""`rollout` against `generate`, and its rows that fail."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jax_kv
from tests import hlo
from tests.product.models import (
    VOCAB,
    Careless,
    Table,
    assert_same,
    compilations,
    listed,
    padded,
    random_prompts,
    rows,
    scanned,
    stored_tokens,
)

PROMPTS = random_prompts(2, 11)
TOKENS, MASK = padded(PROMPTS)
SAMPLING = {"temperature": 0.9, "top_k": 30, "top_p": 0.95, "key": jax.random.key(0)}


@struct.dataclass
class Short(Table):
    max_length = 8


@functools.partial(jax.jit, static_argnames="max_new_tokens")
def traced(model, tokens, max_new_tokens=4, **options):
    return jax_kv.rollout(model, tokens, max_new_tokens=max_new_tokens, **options)


def three_rows(model, prompts=([1], [1], [1]), **changes):
    """Arguments for `traced`, of one set of shapes so that tests share a program. A row holds 5 tokens."""
    tokens, mask = padded(prompts, 9)
    arguments = {
        "tokens": tokens,
        "mask": mask,
        "cache": model.init_cache(3, 5),
        "stop_tokens": np.array([-1, -1]),
    }
    arguments |= {"temperature": np.zeros(3), "top_k": np.ones(3, int), "top_p": np.ones(3)}
    return arguments | {"model": model, "repetition_penalty": np.ones(3)} | changes


def failed(out):
    """Which rows end in NaN. No other logprob may be NaN."""
    logprobs = rows(out.logprobs, out.lengths)
    assert not any(np.isnan(row[:-1]).any() for row in logprobs)
    return [bool(np.isnan(row[-1])) for row in logprobs]


def test_it_gives_what_generate_gives():
    model, options = scanned(), {"max_new_tokens": 12, **SAMPLING}
    options["stop_tokens"] = jax_kv.generate(model, PROMPTS, **options).tokens[0][4:5]
    result = jax_kv.generate(model, PROMPTS, **options)
    assert len(result.tokens[0]) <= 5 < len(result.tokens[1])
    out = traced(model, TOKENS, mask=MASK, cache=model.init_cache(2, 64), **options)
    assert_same(out, result)
    assert out.cache.lengths.tolist() == result.cache.lengths.tolist()
    assert not out.cache.overflowed.any()


def test_an_eager_call_consumes_its_cache_and_compiles_once():
    def run(model, **options):
        return jax_kv.rollout(model, TOKENS, mask=MASK, max_new_tokens=6, **options)

    cache, other = Table.counting().init_cache(2, 64), Table(Table.counting().logits.T)
    committed, keys = jax.device_put(other, jax.devices()[0]), jax.random.split(jax.random.key(1))
    first = run(Table.counting(), cache=cache, temperature=1, top_k=1, key=keys, history=np.full((2, 1), -1))
    with pytest.raises(ValueError, match="consumed by an earlier call"):
        run(other, cache=cache)
    options = {"temperature": [0.5, 2], "top_k": 9, "top_p": 0.8, "repetition_penalty": 2, "key": keys}
    with compilations() as compiled:
        second = run(committed, cache=first.cache, stop_tokens=[1, 2], history=[[-1], [-1]], **options)
    assert compiled == []
    assert_same(second, jax_kv.generate(other, PROMPTS, max_new_tokens=6, stop_tokens=[1, 2], **options))
    turns = zip(PROMPTS, first.tokens.tolist(), rows(second.tokens, second.lengths), strict=True)
    assert stored_tokens(second.cache) == [prompt + one + prompt + two for prompt, one, two in turns]


def test_it_ends_when_every_row_has_finished():
    steps = []

    def watch(logits, tokens, step):
        jax.debug.callback(steps.append, step)
        return logits

    out = jax_kv.rollout(Table.counting(), [[1], [3]], max_new_tokens=50, stop_tokens=[5], logits_fn=watch)
    assert rows(out.tokens, out.lengths) == [[2, 3, 4, 5], [4, 5]]
    jax.effects_barrier()
    assert len(steps) == 4


def long_prompts():
    """Tokens, a mask, and the real tokens of each row."""
    tokens = np.array(random_prompts(1100, 1100, 1100))
    mask = np.stack([np.arange(1100) < 3, np.arange(1100) % 7 == 0, np.ones(1100, bool)])
    return tokens, mask, [row[real].tolist() for row, real in zip(tokens, mask, strict=True)]


def test_a_long_prompt_is_read_in_chunks_wherever_its_padding_is():
    widths = set()

    @struct.dataclass
    class Watched(Table):
        def __call__(self, tokens, cache, **options):
            widths.add(tokens.shape[1])
            return Table.__call__(self, tokens, cache, **options)

    tokens, mask, prompts = long_prompts()
    out = jax_kv.rollout(Watched.counting(), tokens, mask=mask, max_new_tokens=2)
    assert widths == {1, 367}
    assert stored_tokens(out.cache) == [
        [*row, (row[-1] + 1) % VOCAB, (row[-1] + 2) % VOCAB] for row in prompts
    ]


@pytest.mark.exhaustive
def test_a_long_prompt_that_does_not_fit_leaves_none_of_its_chunks():
    tokens, mask, prompts = long_prompts()
    out = jax_kv.rollout(
        Table.counting(), tokens, mask=mask, max_new_tokens=0, cache=Table.counting().init_cache(3, 600)
    )
    assert (out.tokens.shape, out.logprobs.shape, out.lengths.tolist()) == ((3, 0), (3, 0), [0, 0, 0])
    assert stored_tokens(out.cache) == [*prompts[:2], []]
    assert out.cache["kv"].overflowed.tolist() == [False, False, True]


def test_a_row_that_overflows_ends_with_nan_and_the_others_go_on():
    arguments = three_rows(Table.counting(), [[1], [5, 6, 7], [9] * 6])
    out = traced(**arguments)
    assert rows(out.tokens, out.lengths) == [[2, 3, 4, 5], [8, 9, 10], [0]]
    assert failed(out) == out.cache["kv"].overflowed.tolist() == [False, True, True]
    assert stored_tokens(out.cache) == [[1, 2, 3, 4, 5], [5, 6, 7, 8, 9], []]

    again = traced(**arguments | {"cache": out.cache})
    assert again.lengths.tolist() == [1, 1, 1]
    assert stored_tokens(again.cache) == stored_tokens(out.cache)


@pytest.mark.exhaustive
def test_layers_of_different_kinds_stay_level_when_a_pool_runs_out():
    cache = [listed().init_cache(2, 64)[0], listed().init_cache(2, 64, page_size=16, num_pages=2)[1]]
    out = traced(listed(), TOKENS, mask=MASK, max_new_tokens=9, cache=cache)
    assert (failed(out), out.lengths.tolist()) == ([False, True], [9, 6])
    assert [part.lengths.tolist() for part in out.cache] == [[11, 16]] * 2
    assert [part.overflowed.tolist() for part in out.cache] == [[False, True]] * 2


def test_nan_logits_end_only_a_running_row():
    model = Table(Table.counting().logits.at[4, VOCAB - 1].set(jnp.nan).at[12].set(jnp.nan))
    out = traced(**three_rows(model, [[20], [2], [10]], stop_tokens=np.array([12, -1])))
    assert rows(out.tokens, out.lengths) == [[21, 22, 23, 24], [3, 4, 0], [11, 12]]
    assert failed(out) == [False, True, False]
    assert stored_tokens(out.cache) == [[20, 21, 22, 23, 24], [2, 3, 4], [10, 11, 12]]
    assert not out.cache["kv"].overflowed.any()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (-1, np.nan, np.inf, 0.5)),  # The last has no key.
        *(("top_p", value) for value in (0, 1.5, np.nan)),
        *(("repetition_penalty", value) for value in (0, -1, np.inf, np.nan)),
        ("top_k", 0),
        ("tokens", VOCAB),
        ("tokens", -1),
        ("mask", False),
    ],
)
def test_a_traced_argument_that_is_wrong_fails_its_row(name, value):
    arguments = three_rows(Table.counting())
    arguments[name][1] = value
    out = traced(**arguments)
    assert rows(out.tokens, out.lengths) == [[2, 3, 4, 5], [0], [2, 3, 4, 5]]
    assert failed(out) == [False, True, False]


def test_a_traced_history_counts_and_one_that_is_missing_or_wrong_fails_its_row():
    model = Table(np.tile(np.float32([0, 0, 0, 10, 9.7, 9.4] + [0] * (VOCAB - 6)), (VOCAB, 1)))
    cache = jax_kv.generate(model, [[3]] * 3, max_new_tokens=0, cache=model.init_cache(3, 5)).cache
    arguments = three_rows(model, cache=cache, stop_tokens=np.array([3, 4]))
    arguments["repetition_penalty"][:2] = 1.1
    assert failed(traced(**arguments)) == [True, True, False]
    out = traced(**arguments, history=np.array([[-1, 3], [VOCAB, -1], [3, 3]]))
    assert (out.tokens[0, 0], failed(out)) == (4, [False, True, True])


def test_a_traced_row_ends_at_the_models_context_in_a_ring_too():
    model = Short.counting()
    tokens, mask = padded([[1], [1] * 6, [1] * 9])
    out = traced(model, tokens, mask=mask, cache=model.init_cache(3, 4, ring=True))
    assert out.lengths.tolist() == [4, 3, 1]
    assert failed(out) == out.cache["kv"].overflowed.tolist() == [False, True, True]
    assert out.cache["kv"].lengths.tolist() == [5, 8, 0]
    assert jax.eval_shape(traced, model, tokens, mask=mask).cache["kv"].capacity == 8


@pytest.mark.exhaustive
def test_a_model_that_drops_the_mask_fails_its_padded_rows():
    out = jax_kv.rollout(Careless.counting(), [[1, 2], [0, 3]], mask=[[1, 1], [0, 1]], max_new_tokens=2)
    assert failed(out) == [False, True]


def test_the_program_has_no_callback_and_no_copy_of_the_cache():
    def step(model, cache, options):
        return jax_kv.rollout(model, TOKENS, mask=MASK, max_new_tokens=8, cache=cache, **options)

    cache = jax.eval_shape(lambda: scanned().init_cache(2, 8192))
    lowered = jax.jit(step, donate_argnames="cache").lower(scanned(), cache, SAMPLING)
    compiled = lowered.compile()
    layer = max(leaf.size for leaf in jax.tree.leaves(cache)) // 4
    assert set(hlo.host_waits(compiled.as_text())) == {"while"}
    assert not hlo.moves(compiled.as_text(), layer)
    assert compiled.memory_analysis().alias_size_in_bytes >= cache.nbytes


def test_a_step_writes_one_column_of_the_tables_in_place():
    def run(model, cache):
        def add_last(logits, tokens, step):
            return logits + tokens[:, step - 1, None]

        return jax_kv.rollout(model, [[1]] * 8, max_new_tokens=30_000, logits_fn=add_last, cache=cache)

    model = Table.counting()
    text = jax.jit(run).lower(model, model.init_cache(8, 16, ring=True)).compile().as_text()
    on_tables = [name for name, size in hlo.operations(text) if size >= 30_000]
    assert on_tables.count("dynamic-update-slice") == 2
    assert not {"select", "iota", "compare"} & {*on_tables}
    assert "copy" not in [
        name for name, size in hlo.operations(text[: text.index("\nENTRY")]) if size >= 30_000
    ]
